"""All that a model's memory depends on. It comes from a package, or from a config alone."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Self

from msgspec import Struct, field

from ltserve.package.manifest import MAX_ADAPTERS, MAX_LORA_RANK, Manifest, NativeCode, Projection, WeightSpec
from ltserve.spec.images import TowerShape
from ltserve.spec.layout import Layout
from ltserve.spec.state import blocks_held
from ltserve.spec.step import DRAFT_CONTEXT, DRAFT_SEQUENCES
from ltserve.spec.target import CPU, Target


class RankShape(Struct, frozen=True):
    """The part of a model that one rank holds."""

    weight_bytes: int
    block_bytes: int
    layers: int  # transformer blocks
    projections: list[Projection]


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
        )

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


def count_parameters(weights: Iterable[WeightSpec]) -> int:
    """The number of values in the checkpoint's tensors that these weights are made from."""
    shapes = {part.name: part.shape for spec in weights if spec.layout != "plain" for part in spec.parts}
    return sum(map(math.prod, shapes.values()))


def adapter_floats(projections: Iterable[Projection], rank: int) -> int:
    return rank * sum(projection.size for projection in projections)


def token_bytes(projections: Iterable[Projection]) -> int:
    """The bytes that these layers read and write for each token. Fused projections share their input."""
    return 4 * sum(each.uses * (each.outputs + (0 if each.column else each.inputs)) for each in projections)
