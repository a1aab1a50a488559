"""The products and attention of a training pass. They run in slices, with a pause for serving before each.

A GPU takes each whole: it is as quick as a CPU's slice.
"""

import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ltserve.kernels import device, ops
from ltserve.layers import Attention, Batch, Linear
from ltserve.layers.experts import ExpertLinear
from ltserve.layers.slots import Slots
from ltserve.training.pack import Pack

SLICE_FLOPS = 1.25e9  # some 10 ms on two cores
# In a product's slice: enough to repay reading the weights, few enough to stay in cache.
LEAST_ROWS, MOST_ROWS = 64, 384


@dataclass
class PackedBatch(Batch):
    pack: Pack
    slots: Slots
    slot: int  # the trained one is 0
    gradient: Tensor  # of slot 0, which backward passes add to
    pause: Callable[[], None]
    dropout: float = 0
    seed: int = 0
    balance: float = 0  # the weight of each layer's load-balancing loss
    positions: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.positions = self.pack.positions
        self.chosen = torch.full_like(self.positions, self.slot)
        self._adapted: list[int] = self.slots.listed[0, :, 1].tolist()
        # Autograd calls a backward only if an input asks for a gradient, and the factors' is kept outside it.
        self._asking = torch.empty(0, requires_grad=True)

    def multiply(self, layer: Linear, x: Tensor) -> Tensor:
        out: Tensor = _Product.apply(x.contiguous(), self._asking_for(layer), self, layer)  # type: ignore[no-untyped-call]
        return out

    def multiply_chosen(self, layer: ExpertLinear, x: Tensor, chosen: Tensor) -> Tensor:
        out: Tensor = _ExpertProduct.apply(x.contiguous(), self._asking_for(layer), self, layer, chosen)  # type: ignore[no-untyped-call]
        return out

    def balancing(self, router: Linear) -> float:
        return 0 if self._asking_for(router) is None else self.balance

    def _asking_for(self, layer: Linear | ExpertLinear) -> Tensor | None:
        return self._asking if any(self._adapted[i] for i in layer.projections) else None

    def attend(self, layer: Attention, qkv: Tensor) -> Tensor:
        out: Tensor = _Attention.apply(qkv, self, layer)  # type: ignore[no-untyped-call]
        return out

    def mask(self, layer: Linear, x: Tensor) -> Tensor:
        """Dropout's. It is drawn again whenever it is needed, and one serves all the projections of a layer."""
        part = layer.weight.spec.parts[0]  # drawn for the whole layer, so that a layout does not change it
        random = torch.Generator(x.device).manual_seed((self.seed + zlib.crc32(part.name.encode())) % 2**63)
        drawn = torch.rand(len(x), part.shape[1], generator=random, device=x.device)[:, slice(*part.columns or (None,))]
        return drawn.contiguous().ge_(self.dropout).div_(1 - self.dropout)

    def slices(self, count: int, size: int) -> Iterator[slice]:
        """Of nearly equal lengths, none over `size`."""
        pieces = -(-count // size)
        for i in range(pieces):
            self.pause()
            yield slice(count * i // pieces, count * (i + 1) // pieces)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, asking: Tensor | None, batch: PackedBatch, layer: Linear) -> Tensor:
        adapted = asking is not None
        thinned = x * batch.mask(layer, x) if adapted and batch.dropout else x
        ctx.save_for_backward(thinned if adapted else None)
        ctx.batch, ctx.layer = batch, layer
        pieces = [
            layer.product(x[rows], batch.slots.choose(batch.chosen[rows]) if adapted else None, thinned[rows])
            for rows in batch.slices(len(x), _product_rows(layer))
        ]
        return _joined(pieces)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        batch, layer, (x,) = ctx.batch, ctx.layer, ctx.saved_tensors
        wanted, d_out = ctx.needs_input_grad[0], d_out.contiguous()
        d_thinned = torch.zeros_like(x) if wanted and x is not None and batch.dropout else None
        adapters = ops.Adapters(batch.chosen, batch.slots.factors, batch.slots.listed)
        weight, pieces = layer.weight, []
        for rows in batch.slices(len(d_out), _product_rows(layer)):
            d_x = None
            if wanted:
                pieces.append(d_x := ops.linear_backward(d_out[rows], weight.data, weight.spec.format, layer.inputs))
            if x is not None:
                d_x = d_x if d_thinned is None else d_thinned[rows]
                ops.lora_backward(d_out[rows], x[rows], adapters, layer.projections, batch.gradient, d_x)
        d_x = _joined(pieces) if wanted else None
        if d_x is not None and d_thinned is not None:
            d_x.addcmul_(d_thinned, batch.mask(layer, x))
        return d_x, None, None, None


class _ExpertProduct(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, asking: Tensor | None, batch: PackedBatch, layer: ExpertLinear, chosen: Tensor
    ) -> Tensor:
        adapted = asking is not None
        ctx.save_for_backward(x if adapted else None, chosen)
        ctx.batch, ctx.layer, ctx.width = batch, layer, x.shape[1]
        pieces = [
            layer.product(x[rows], chosen[rows], batch.slots.choose(batch.chosen[rows]) if adapted else None)
            for rows in batch.slices(len(x), _expert_rows(layer))
        ]
        return _joined(pieces)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        batch, layer, (x, chosen), d_out = ctx.batch, ctx.layer, ctx.saved_tensors, d_out.contiguous()
        adapters, pieces = ops.Adapters(batch.chosen, batch.slots.factors, batch.slots.listed), []
        for rows in batch.slices(len(d_out), _expert_rows(layer)):
            d_x = (
                ops.expert_linear_backward(d_out[rows], chosen[rows], layer.stack) if ctx.needs_input_grad[0] else None
            )
            if x is not None:
                lora = adapters, layer.projections.start, batch.gradient
                ops.expert_lora_backward(d_out[rows], x[rows], chosen[rows], layer.stack, *lora, d_x)
            if d_x is not None:
                pieces.append(d_x if d_x.shape[1] == ctx.width else d_x.unflatten(1, (-1, ctx.width)).sum(1))
        return _joined(pieces) if pieces else None, None, None, None, None


class _Attention(Function):
    """The serving kernel, on pages that last for this call. So the trainer sees keys and values as the server does."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, batch: PackedBatch, layer: Attention) -> Tensor:
        ctx.batch, ctx.layer = batch, layer
        paging, (dtype, shape) = batch.pack.paging, layer.page
        pages = qkv.new_empty(paging.blocks, *shape, dtype=dtype)
        repeats, longest = len(paging.tokens) > len(qkv), max(len(path) for path, _ in batch.pack.paths)
        spread = qkv.index_select(0, paging.tokens) if repeats else qkv
        pieces = [
            ops.attention(spread[at], pages, paging.positions[at], paging.rows[at], paging.tables, *layer.form)
            for at in batch.slices(len(spread), _query_rows(layer, longest, products=2))
        ]
        out = _joined(pieces).index_select(0, paging.firsts) if repeats else _joined(pieces)
        ctx.save_for_backward(qkv, out if device.current().gpu else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        batch, layer, (qkv, out), d_out = ctx.batch, ctx.layer, ctx.saved_tensors, d_out.contiguous()
        if out is not None:
            tree = batch.pack.roots, batch.pack.ends, batch.positions
            return ops.tree_attention_backward(qkv, out, d_out, *tree, layer.form, layer.kv_dtype), None, None
        d_qkv = torch.zeros_like(qkv)
        for path, first in batch.pack.paths:
            for at in batch.slices(len(path) - first, _query_rows(layer, len(path), products=5)):
                queries = range(first + at.start, first + at.stop)
                ops.attention_backward(qkv, d_out, path, queries, layer.form, layer.kv_dtype, d_qkv)
        return d_qkv, None, None


def _product_rows(layer: Linear | ExpertLinear) -> int:
    if device.current().gpu:
        return sys.maxsize
    return min(MOST_ROWS, max(LEAST_ROWS, int(SLICE_FLOPS / (2 * layer.work))))


def _expert_rows(layer: ExpertLinear) -> int:
    """Each expert needs rows enough to repay reading it, even if the slice then takes longer."""
    return max(_product_rows(layer), LEAST_ROWS // 2 * layer.spread)


def _query_rows(layer: Attention, length: int, products: int) -> int:
    return sys.maxsize if device.current().gpu else max(8, int(SLICE_FLOPS / (2 * products * length * layer.work)))


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
