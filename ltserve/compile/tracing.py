"""`torch.export`, with a failure traced to the user's line."""

import contextlib
import logging
import traceback
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.export import ExportedProgram

from ltserve.models.program import blame, own_frames
from ltserve.spec.errors import LtserveError


def export(module: nn.Module, inputs: tuple[object, ...], shapes: tuple[object, ...]) -> ExportedProgram:
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it prints the traceback of what it then raises
    attempt = partial(torch.export.export, module, inputs, dynamic_shapes=shapes, strict=False)
    try:
        return attempt()
    except LtserveError:
        raise
    except Exception as error:
        if "Constraints violated" in str(error) and (frame := _narrowing(attempt)):
            raise LtserveError(
                f"exporting the model failed at line {frame.lineno} of {frame.filename}: it ties the graph "
                "to some sizes of batch, as a branch on a size does, or len() in place of .shape[0]"
            ) from None
        raise blame(error, "exporting the model") from None


def _narrowing(attempt: Callable[[], object]) -> traceback.FrameSummary | None:
    """torch complains only once the trace is over. But it logs as it narrows a size, with the cause on the stack."""
    log, frames = logging.getLogger("torch.fx.experimental.symbolic_shapes"), list[traceback.FrameSummary]()

    def note(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("_update_var_to_range"):
            frames.extend(own_frames(traceback.extract_stack())[-1:])
        return False

    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    with contextlib.suppress(Exception):
        attempt()
    log.removeFilter(note)
    log.setLevel(level)
    return frames[0] if frames else None
