"""All that a model's memory depends on. It comes from a package, or from a config alone."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from ltserve.package.manifest import MAX_ADAPTERS, MAX_LORA_RANK, Manifest, NativeCode, Projection, WeightSpec
from ltserve.spec.images import TowerShape
from ltserve.spec.layout import DataParallelism, Layout
from ltserve.spec.state import blocks_held
from ltserve.spec.step import DRAFT_CONTEXT, DRAFT_SEQUENCES
from ltserve.spec.target import CPU, Target


class Mixing(Struct, frozen=True, array_like=True):
    """The widths of a layer that mixes tokens, which context parallelism sends."""

    by_head: int  # of its inputs and outputs that belong to one head each
    shared: int = 0  # of the keys and values that several heads share
    groups: int = 1  # how many such sets of heads it has
    circulated: int = 0  # of the keys and values that go round a ring


class Exchanges(Struct, frozen=True):
    """The widths of the activations that a rank's blocks exchange, for each token."""

    sums: list[int]  # that tensor parallelism adds up, in the forward or the backward pass
    mixers: list[Mixing]
    dispatched: list[int]  # for each mixture, of a token's copies for its experts
    splits_tokens: bool  # whether it uses sequence parallelism


class RankShape(Struct, frozen=True):
    """The part of a model that one rank holds."""

    weight_bytes: int
    block_bytes: int
    layers: int  # transformer blocks
    projections: list[Projection]
    exchanges: Exchanges | None = None  # known only from the model's code, and not from a package
    spread_bytes: int = 0  # of `weight_bytes`, the experts that data-parallel ranks divide among themselves

    def frozen_bytes(self, parallelism: DataParallelism) -> int:
        """What a rank holds of the base model while it trains an adapter."""
        shards = parallelism.dp_cp_size if parallelism.shard == "weights" else 1
        return (self.weight_bytes - self.spread_bytes) // shards + self.spread_bytes


class ModelShape(Struct, frozen=True):
    name: str
    quant: str
    kv_dtype: str
    layout: Layout
    ranks: list[RankShape]
    projections: list[Projection]  # of the whole model, as PEFT has them
    hidden_size: int
    vocab_size: int
    context_length: int
    block_size: int
    max_tokens: int  # in a step
    parameters: int
    max_adapters: int = MAX_ADAPTERS
    max_lora_rank: int = MAX_LORA_RANK
    target: Target = CPU
    windows: list[int] = field(default_factory=lambda: [0])  # each cache group's sliding window; 0 is full attention
    long_rope_after: int = 0
    slot_blocks: int = 0  # that a sequence's recurrent state takes
    draft: "ModelShape | None" = None  # a draft model, which rank 0 holds
    tower: TowerShape | None = None  # likewise, a vision tower
    key_bias: bool = False
    tied: bool = False  # whether the head is the embedding

    @classmethod
    def of(cls, manifest: Manifest, native: NativeCode, draft: "ModelShape | None" = None) -> Self:
        return cls(
            manifest.name,
            manifest.quant,
            manifest.kv_dtype,
            manifest.layout,
            [RankShape(r.weight_bytes, r.block_bytes, r.layers, r.projections) for r in native.ranks],
            native.projections,
            native.width,
            manifest.vocab_size,
            manifest.context_length,
            native.block_size,
            native.max_tokens,
            count_parameters(spec for rank in native.ranks for spec in rank.weights),
            manifest.max_adapters,
            manifest.max_lora_rank,
            native.platform.target,
            native.windows,
            native.long_rope_after,
            native.slot_blocks,
            draft,
            native.tower.shape if native.tower else None,
            has_key_bias(spec for rank in native.ranks for spec in rank.weights),
            is_tied((spec for rank in native.ranks for spec in rank.weights), manifest.vocab_size, native.width),
        )

    def expert_ranks(self, parallelism: DataParallelism) -> int:
        """How many data-parallel ranks share one copy of the experts: as many as leave each at least one."""
        experts = min((each.experts for each in self.projections if each.kind == "experts"), default=0) * self.layout.ep
        sizes = range(1, experts // self.layout.tp + 1)
        return max((size for size in sizes if parallelism.dp_cp_size % size == 0), default=1)

    def with_experts_spread(self, parallelism: DataParallelism) -> Self:
        """The shape as a rank of a distributed job holds it."""
        if (size := self.expert_ranks(parallelism)) == 1:
            return self
        ranks = []
        for rank, share in enumerate(self.ranks):
            held = [
                replace(p, experts=-(-p.experts // size), split=True) if _is_mixture(p) else p
                for p in share.projections
            ]
            each = share.weight_bytes / sum(self.matrix_values(rank))
            before, after = (int(each * expert_values(some)) for some in (share.projections, held))
            ranks.append(
                replace(share, weight_bytes=share.weight_bytes - before + after, projections=held, spread_bytes=after)
            )
        return replace(self, ranks=ranks)

    def matrix_values(self, rank: int) -> tuple[int, int]:
        """The values in a rank's blocks' matrices, and in its embedding and head."""
        blocks = sum(each.experts * each.inputs * each.outputs for each in self.ranks[rank].projections)
        stage = self.layout.stage(rank)
        tables = (stage == 0) + (stage == self.layout.pp - 1)
        return blocks, min(tables, 2 - self.tied) * self.vocab_size * self.hidden_size // self.layout.tp

    def table_width(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks(self, tokens: int) -> int:
        """How many of the pool's blocks a sequence of so many tokens needs."""
        whole = self.tower.whole_tokens if self.tower else 0  # these need their blocks at once, beside a window's
        held = (blocks_held(tokens, window and window + whole, self.block_size) for window in self.windows)
        return self.slot_blocks + sum(held)

    def spare_blocks(self, tokens: int) -> int:
        """How many more let such a sequence's sliding windows take two whole steps of its prompt at a time."""
        wide = (window and window + 2 * self.max_tokens for window in self.windows)
        return (
            sum(blocks_held(tokens, window, self.block_size) for window in wide)
            + self.slot_blocks
            - self.blocks(tokens)
        )

    @property
    def snapshot_blocks(self) -> int:
        """What a sequence leaves in the prefix cache beside its KV: snapshots in its prompt and in its reply."""
        return 2 * self.slot_blocks

    @property
    def draft_context(self) -> int:
        """How many tokens of a sequence this model sees as a draft model."""
        return min(DRAFT_CONTEXT, self.long_rope_after or self.context_length)

    @property
    def draft_blocks(self) -> int:
        """The size of its cache as a draft model. A recurrent state is kept from before the draft tokens too."""
        return DRAFT_SEQUENCES * (len(self.windows) * self.table_width(self.draft_context) + 2 * self.slot_blocks)

    def longest_in(self, blocks: int) -> int:
        """The length of the longest sequence that fits in so many blocks."""
        return bisect_right(range(1, self.context_length + 1), blocks, key=self.blocks)

    def tokens_in(self, blocks: int, length: int) -> int:
        """How many tokens so many blocks hold, in sequences of that length."""
        return blocks * self.table_width(length) * self.block_size // self.blocks(length)


def has_key_bias(weights: Iterable[WeightSpec]) -> bool:
    """Such a bias may dwarf what tells two keys apart, as in Qwen2, and FP8's three bits of mantissa then lose that."""
    return any(part.name.endswith("k_proj.bias") for spec in weights for part in spec.parts)


def is_tied(weights: Iterable[WeightSpec], vocab_size: int, width: int) -> bool:
    return len({part.name for spec in weights for part in spec.parts if part.shape == (vocab_size, width)}) == 1


def expert_values(projections: Iterable[Projection]) -> int:
    return sum(each.experts * each.inputs * each.outputs for each in filter(_is_mixture, projections))


def _is_mixture(projection: Projection) -> bool:
    return projection.kind == "experts" and not projection.per_head


def count_parameters(weights: Iterable[WeightSpec]) -> int:
    """The number of values in the checkpoint's tensors that these weights are made from."""
    shapes = {part.name: part.shape for spec in weights if spec.layout != "plain" for part in spec.parts}
    return sum(map(math.prod, shapes.values()))


def adapter_floats(projections: Iterable[Projection], rank: int) -> int:
    return rank * sum(projection.size for projection in projections)


def token_bytes(projections: Iterable[Projection]) -> int:
    """The bytes that these layers read and write for each token. Fused projections share their input."""
    return 4 * sum(each.uses * (each.outputs + (0 if each.column else each.inputs)) for each in projections)
