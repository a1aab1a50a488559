"""The batch of a training pass: its token mixing and its collectives. Subclasses add the matmuls.

On a CPU, long operations run in slices, with a pause for serving before each. A GPU is fast enough to run them whole.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ltserve import parallel
from ltserve.kernels import device, ops
from ltserve.kernels.recurrent import ScanInputs
from ltserve.layers import Batch, Experts, Linear
from ltserve.layers.attention import PagedAttention
from ltserve.layers.images import ImageInputs
from ltserve.layers.recurrent import Scan, ShortConv
from ltserve.layers.weight import data
from ltserve.parallel import experts
from ltserve.spec.training import PackedSequence
from ltserve.training import context, recurrent
from ltserve.training.base import LoadedModel
from ltserve.training.packed import PackedTokens

SLICE_FLOPS = 1.25e9  # some 10 ms on two cores


class PackedBatch(Batch):
    def __init__(
        self, base: LoadedModel, rows: list[PackedSequence], pause: Callable[[], None], aux_loss_weight: float
    ) -> None:
        """`aux_loss_weight` is the weight of each layer's load-balancing loss."""
        training_mesh, cp = base.training_mesh, base.parallelism.cp
        self.cp_group = training_mesh.cp_group if training_mesh and cp > 1 else None
        self._tp_group = training_mesh.tp_group if training_mesh and base.sequence_parallel else None
        sp_size = self._tp_group.size() if self._tp_group else 1
        self._ep_group = training_mesh.ep_group if training_mesh else None
        self._exchanges_heads = base.parallelism.exchanges_heads(bool(base.model.slot_blocks))
        self.packed = self.whole = PackedTokens.of(rows, sp_size * (2 * cp if self.cp_group else 1))
        if self.cp_group:
            self.packed = self.packed.part(parallel.zigzag(len(self.packed.ids), self.cp_group.rank(), cp))
        self.positions, self.rope_positions, self.pause = self.packed.positions, self.packed.rope_positions, pause
        if (tower := base.model.tower) and any(row.images for row in rows):
            runs = ((row.images, row.shared, row.num_inputs) for row in rows)
            self.images = ImageInputs.of(runs, tower.embedding_width)
        self.local_tokens = len(self.positions) // sp_size  # this rank's tokens between two blocks
        self._head, self._aux_loss_weight = base.model.head, aux_loss_weight / cp
        # Autograd runs a backward only if an input requires a gradient, and the weights' gradients are kept outside it.
        self._grad_anchor = torch.empty(0, requires_grad=True)

    def parallel_matmul(self, layer: Linear, x: Tensor) -> Tensor:
        if not (self._tp_group and layer.split):
            return super().parallel_matmul(layer, x)
        if layer is self._head:  # its input comes from `gathered`, whose backward sums the ranks' gradients
            return self.matmul(layer, x)
        exchange = parallel.all_gather if layer.split == "outputs" else parallel.reduce_scatter
        return exchange(x, self._tp_group, product=partial(self.matmul, layer))

    def sum_over_ranks(self, x: Tensor, tag: int) -> Tensor:
        return parallel.reduce_scatter(x, self._tp_group) if self._tp_group else super().sum_over_ranks(x, tag)

    def gathered(self, x: Tensor) -> Tensor:
        """Under sequence parallelism, gathers all the tokens from the ranks' shares."""
        return parallel.all_gather(x, self._tp_group) if self._tp_group else x

    def in_fp8(self, layer: Linear) -> bool:
        """Whether a layer's backward matmuls run in FP8. Most of the logits' gradient would be too small for it."""
        return device.current().precision == "fp8" and bool(layer.projections)

    def run_experts(self, layer: Experts, x: Tensor, chosen: Tensor) -> Tensor:
        if self._ep_group:
            return experts.dispatch(x, chosen, layer.reachable, layer.run, self._ep_group)
        return layer.run(x, chosen)

    def attend(self, layer: PagedAttention, qkv: Tensor) -> Tensor:
        if not self.cp_group:
            return self._attend(layer, qkv)
        if self._exchanges_heads:
            return context.attend_by_heads(layer, qkv, self._attend, self.cp_group)
        return context.ring_attention(layer, qkv, self.whole, self.cp_group)

    def convolve(self, layer: ShortConv, x: Tensor) -> Tensor:
        run = partial(recurrent.convolve, packed=self.whole)
        return context.convolve_by_channels(layer, x, run, self.cp_group) if self.cp_group else run(layer, x)

    def scan(self, layer: Scan, inputs: ScanInputs) -> Tensor:
        run = partial(recurrent.scan, packed=self.whole, slices=self.slices)
        return context.scan_by_heads(layer, inputs, run, self.cp_group) if self.cp_group else run(layer, inputs)

    def _attend(self, layer: PagedAttention, qkv: Tensor) -> Tensor:
        out: Tensor = _Attention.apply(qkv, data(layer.sinks), self, layer)  # type: ignore[no-untyped-call]
        return out

    def slices(self, count: int, size: int) -> Iterator[slice]:
        """Cuts `count` rows into nearly equal slices of at most `size`, and pauses for serving before each."""
        for piece in even_slices(count, size):
            self.pause()
            yield piece


def even_slices(count: int, size: int) -> list[slice]:
    pieces = -(-count // size)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


class _Attention(Function):
    """Runs the serving kernel on temporary pages, so that the trainer sees keys and values as the server does."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sinks: Tensor | None, batch: PackedBatch, layer: PagedAttention) -> Tensor:
        ctx.batch, ctx.layer, heads = batch, layer, layer.head_config
        paging, (dtype, shape) = batch.packed.paging, layer.page
        pages = qkv.new_empty(paging.blocks, *shape, dtype=dtype)
        repeats, longest = len(paging.tokens) > len(qkv), max(len(path) for path, _ in batch.packed.paths)
        repeated = qkv.index_select(0, paging.tokens) if repeats else qkv
        if (reach := layer.reach(batch)) is not None:  # a slice's tokens may see those of the next
            reach = reach.index_select(0, paging.tokens)
            ops.write_kv(repeated, pages, paging.positions, paging.rows, paging.tables, heads)
        pieces = []
        for at in batch.slices(len(repeated), _query_rows(layer, longest, matmuls=2)):
            cache = pages, paging.positions[at], paging.rows[at], paging.tables
            pieces.append(ops.attention(repeated[at], *cache, heads, sinks, reach=None if reach is None else reach[at]))
        out = joined(pieces).index_select(0, paging.firsts) if repeats else joined(pieces)
        ctx.save_for_backward(qkv, sinks, out if device.current().gpu else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        batch, layer, (qkv, sinks, out), d_out = ctx.batch, ctx.layer, ctx.saved_tensors, d_out.contiguous()
        heads, kv_dtype = layer.head_config, layer.kv_dtype
        d_sinks = qkv.new_zeros(len(qkv), heads.queries) if ctx.needs_input_grad[1] else None
        if out is not None:
            tree = batch.whole.roots, batch.whole.ends, batch.whole.positions
            d_qkv = ops.tree_attention_backward(qkv, out, d_out, tree, heads, sinks, kv_dtype, d_sinks)
        else:
            d_qkv, reach = torch.zeros_like(qkv), layer.reach(batch)
            for path, first in batch.packed.paths:
                # Each slice copies its heads' keys and values, so it has many queries before it has a second head.
                rows = _query_rows(layer, len(path), matmuls=5) * heads.kv
                for queries in even_slices(len(path) - first, rows):
                    positions = range(first, len(path))[queries]
                    for kv_heads in batch.slices(heads.kv, rows // len(positions)):
                        part = path, positions, range(heads.kv)[kv_heads]
                        ops.attention_backward(qkv, d_out, *part, heads, sinks, kv_dtype, d_qkv, d_sinks, reach)
        return d_qkv, None if d_sinks is None else d_sinks.sum(0), None, None


def _query_rows(layer: PagedAttention, length: int, matmuls: int) -> int:
    return sys.maxsize if device.current().gpu else max(8, int(SLICE_FLOPS / (2 * matmuls * length * layer.macs)))


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
