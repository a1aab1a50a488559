"""Runs `torch.export`, and reports a failure with the line of the user's code that caused it."""

import contextlib
import logging
import traceback
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.export import ExportedProgram

from ltserve.models.program import user_frames, wrap_error
from ltserve.spec.errors import LtserveError


def export(module: nn.Module, inputs: tuple[object, ...], shapes: tuple[object, ...]) -> ExportedProgram:
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it prints the traceback of what it then raises
    attempt = partial(torch.export.export, module, inputs, dynamic_shapes=shapes, strict=False)
    try:
        return attempt()
    except LtserveError:
        raise
    except Exception as error:
        if "Constraints violated" in str(error) and (frame := _specializing_frame(attempt)):
            raise LtserveError(
                f"exporting the model failed at line {frame.lineno} of {frame.filename}: it specializes the graph "
                "to some batch sizes, as a branch on a size does, or len() in place of .shape[0]"
            ) from None
        raise wrap_error(error, "exporting the model") from None


def _specializing_frame(attempt: Callable[[], object]) -> traceback.FrameSummary | None:
    """Finds the user's line that narrowed a dynamic size. torch logs it there, but raises only after the trace."""
    log, frames = logging.getLogger("torch.fx.experimental.symbolic_shapes"), list[traceback.FrameSummary]()

    def note(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("_update_var_to_range"):
            frames.extend(user_frames(traceback.extract_stack())[-1:])
        return False

    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    with contextlib.suppress(Exception):
        attempt()
    log.removeFilter(note)
    log.setLevel(level)
    return frames[0] if frames else None
