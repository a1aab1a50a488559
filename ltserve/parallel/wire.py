"""Collectives that round their values to a narrow wire format. Sums are still taken in float32, in rank order.

On an FP8 wire each block of values has a float32 scale. bf16 has float32's range, and so needs none.
"""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup
from torch.nn import functional

from ltserve.parallel.all_to_all import all_to_all
from ltserve.parallel.groups import add_in_order
from ltserve.spec.layout import WIRE_BLOCK, Wire

_FP8 = torch.float8_e4m3fn
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(_FP8).float()


def encode(rows: Tensor, wire: Wire | None) -> Tensor:
    """Returns each row as it travels. Values that are no wider than the wire stay as they are."""
    if wire != "fp8":
        return rows.bfloat16() if wire and rows.itemsize > 2 else rows
    blocks = functional.pad(rows.float(), (0, -rows.shape[1] % WIRE_BLOCK)).view(len(rows), -1, WIRE_BLOCK)
    # A NaN or an infinity makes its block's scale one too, so it cannot hide as a large code.
    scales = blocks.abs().amax(2, keepdim=True).clamp_(min=1e-30) / torch.finfo(_FP8).max
    return torch.cat([(blocks / scales).to(_FP8).view(torch.uint8), scales.view(torch.uint8)], 2).flatten(1)


def decode(rows: Tensor, wire: Wire | None, count: int, dtype: torch.dtype) -> Tensor:
    if wire != "fp8":
        return rows.to(dtype)
    codes, scales = rows.view(len(rows), -1, WIRE_BLOCK + 4).split([WIRE_BLOCK, 4], 2)
    # A CPU has no instruction for this cast, and a table is several times as fast as torch's loop.
    values = _FP8_VALUES.index_select(0, codes.int().flatten()).view(codes.shape) if rows.is_cpu else codes.view(_FP8)
    return values.float().mul_(scales.view(torch.float32)).flatten(1)[:, :count].to(dtype)


def reduce_scatter(slices: Tensor, group: ProcessGroup, wire: Wire | None) -> Tensor:
    """Returns the sum over the ranks of row `rank` of their `slices`."""
    ones = [1] * group.size()
    parts = decode(all_to_all(encode(slices, wire), ones, ones, group), wire, slices.shape[1], slices.dtype)
    parts[group.rank()] = slices[group.rank()]  # it did not travel, so it keeps every bit
    return add_in_order(parts)


def start_all_gather(out: Tensor, x: Tensor, group: ProcessGroup, wire: Wire | None) -> Callable[[], None]:
    """Starts to fill the rows of `out` with each rank's `x`. Returns a function that waits for that.

    A rank's own row is rounded too, so that all have the same values.
    """
    sent = encode(x[None], wire)
    received = out if sent.dtype == out.dtype else sent.new_empty(len(out), sent.shape[1])
    work = distributed.all_gather_into_tensor(received, sent, group, async_op=True)

    def finish() -> None:
        work.wait()
        if received is not out:
            out.copy_(decode(received, wire, len(x), out.dtype))

    return finish


def all_reduce(x: Tensor, group: ProcessGroup, wire: Wire | None) -> None:
    """Sums a flat tensor over the group, in place."""
    if group.size() > 1:
        slices = functional.pad(x, (0, -len(x) % group.size())).view(group.size(), -1)
        start_all_gather(slices, reduce_scatter(slices, group, wire), group, wire)()
        x.copy_(slices.view(-1)[: len(x)])
