"""The matmuls of a training pass with a LoRA adapter, forward and backward."""

import sys
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ltserve.kernels import device, ops
from ltserve.layers import Linear
from ltserve.layers.experts import ExpertLinear
from ltserve.spec.training import PackedSequence
from ltserve.training.base import LoadedModel
from ltserve.training.batch import SLICE_FLOPS, PackedBatch, joined
from ltserve.training.factors import TrainedFactors

# Rows in a slice of a matmul: enough to repay reading the weights, and few enough to stay in cache.
MIN_ROWS, MAX_ROWS = 64, 384


class LoraBatch(PackedBatch):
    def __init__(
        self,
        base: LoadedModel,
        rows: list[PackedSequence],
        pause: Callable[[], None],
        aux_loss_weight: float,
        factors: TrainedFactors,
        slot: int,
        dropout: float,
        seed: int,
    ) -> None:
        super().__init__(base, rows, pause, aux_loss_weight)
        self.slots, self.gradient, self.dropout = factors.slots, factors.slot_gradient, dropout
        self.slot, self.token_slots = slot, torch.full_like(self.positions, slot)
        self._seed, self._calls = seed + (self.cp_group.rank() if self.cp_group else 0), Counter[Linear]()
        self._adapted: list[int] = self.slots.host_entries[0, :, 1].tolist()

    def matmul(self, layer: Linear, x: Tensor) -> Tensor:
        out: Tensor = _LoraMatmul.apply(x.contiguous(), self._anchor_for(layer), self, layer, self._sp_rank(layer))  # type: ignore[no-untyped-call]
        return out

    def expert_matmul(self, layer: ExpertLinear, x: Tensor, chosen: Tensor) -> Tensor:
        out: Tensor = _ExpertMatmul.apply(x.contiguous(), self._anchor_for(layer), self, layer, chosen)  # type: ignore[no-untyped-call]
        return out

    def aux_loss_weight(self, router: Linear) -> float:
        return 0 if self._anchor_for(router) is None else self._aux_loss_weight

    def _anchor_for(self, layer: Linear | ExpertLinear) -> Tensor | None:
        return self._grad_anchor if any(self._adapted[i] for i in layer.projections) else None

    def _sp_rank(self, layer: Linear) -> int:
        """Which rank's tokens this call has. Under sequence parallelism, each rank's need their own dropout mask."""
        self._calls[layer] += 1
        return (self._calls[layer] - 1) % (len(self.positions) // self.local_tokens)

    def mask(self, layer: Linear, x: Tensor, sp_rank: int) -> Tensor:
        """The dropout mask. It is redrawn for the backward pass, and all the projections of a layer share it."""
        part = layer.weight.spec.parts[0]  # drawn for the whole layer, so that a layout does not change it
        random = torch.Generator(x.device).manual_seed((self._seed + zlib.crc32(part.name.encode(), sp_rank)) % 2**63)
        drawn = torch.rand(len(x), part.shape[1], generator=random, device=x.device)[:, slice(*part.columns or (None,))]
        return drawn.contiguous().ge_(self.dropout).div_(1 - self.dropout)


class _LoraMatmul(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, batch: LoraBatch, layer: Linear, sp_rank: int) -> Tensor:
        adapted, rounded = anchor is not None, ops.round_once(x, layer.weight.spec.format)
        dropped = x * batch.mask(layer, x, sp_rank) if adapted and batch.dropout else rounded
        ctx.save_for_backward(dropped if adapted else None)
        ctx.batch, ctx.layer, ctx.sp_rank = batch, layer, sp_rank
        pieces = [
            layer.matmul(rounded[rows], batch.slots.choose(batch.token_slots[rows]) if adapted else None, dropped[rows])
            for rows in batch.slices(len(x), _matmul_rows(layer))
        ]
        return joined(pieces)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        batch, layer, (x,) = ctx.batch, ctx.layer, ctx.saved_tensors
        wanted, d_out = ctx.needs_input_grad[0], ops.round_once(d_out.contiguous())
        d_dropped = torch.zeros_like(x) if wanted and x is not None and batch.dropout else None
        adapters = ops.Adapters(batch.token_slots, batch.slots.factors, batch.slots.host_entries)
        weight, pieces = layer.weight, []
        for rows in batch.slices(len(d_out), _matmul_rows(layer)):
            d_x = None
            if wanted:
                matrix = weight.data, weight.spec.format, layer.inputs
                pieces.append(d_x := ops.linear_backward(d_out[rows], *matrix, fp8=batch.in_fp8(layer)))
            if x is not None:
                d_x = d_x if d_dropped is None else d_dropped[rows]
                ops.lora_backward(d_out[rows], x[rows], adapters, layer.projections, batch.gradient, d_x)
        d_x = joined(pieces) if wanted else None
        if d_x is not None and d_dropped is not None:
            d_x.addcmul_(d_dropped, batch.mask(layer, x, ctx.sp_rank))
        return d_x, None, None, None, None


class _ExpertMatmul(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, batch: LoraBatch, layer: ExpertLinear, chosen: Tensor
    ) -> Tensor:
        adapted = anchor is not None
        ctx.save_for_backward(x if adapted else None, chosen)
        ctx.batch, ctx.layer, ctx.width = batch, layer, x.shape[1]
        slots = batch.token_slots.new_full((len(x),), batch.slot)  # the rows may be other ranks' tokens
        pieces = [
            layer.matmul(x[rows], chosen[rows], batch.slots.choose(slots[rows]) if adapted else None)
            for rows in batch.slices(len(x), _expert_rows(layer))
        ]
        return joined(pieces)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        batch, layer, (x, chosen), d_out = ctx.batch, ctx.layer, ctx.saved_tensors, d_out.contiguous()
        adapters, pieces = ops.Adapters(batch.token_slots, batch.slots.factors, batch.slots.host_entries), []
        wanted = ctx.needs_input_grad[0]
        for rows in batch.slices(len(d_out), _expert_rows(layer)):
            d_x = ops.expert_linear_backward(d_out[rows], chosen[rows], layer.stack) if wanted else None
            if x is not None:
                lora = adapters, layer.projections.start, batch.gradient
                ops.expert_lora_backward(d_out[rows], x[rows], chosen[rows], layer.stack, *lora, d_x)
            if d_x is not None:
                pieces.append(d_x if d_x.shape[1] == ctx.width else d_x.unflatten(1, (-1, ctx.width)).sum(1))
        return joined(pieces) if pieces else None, None, None, None, None


def _matmul_rows(layer: Linear | ExpertLinear) -> int:
    if device.current().gpu:
        return sys.maxsize
    return min(MAX_ROWS, max(MIN_ROWS, int(SLICE_FLOPS / (2 * layer.macs))))


def _expert_rows(layer: ExpertLinear) -> int:
    """Rows in a slice: each expert needs enough to repay reading its weights, even if the slice takes longer."""
    return max(_matmul_rows(layer), MIN_ROWS // 2 * layer.sparsity)
