"""Whether a pack fits the memory for training, and with how many blocks recomputed."""

from dataclasses import dataclass

from ltserve.spec.errors import LtserveError, mib

WORKING_BLOCKS = 4
"""A block's passes take up to this many times what it keeps: its outputs, their gradients, and slices being joined."""

SCRATCH_BYTES = 32 << 20  # the kernels' own


@dataclass(frozen=True)
class Budget:
    limit: int
    fixed: int  # the adapter, its gradient, the optimizer's state and a slice of logits
    blocks: int
    kept: int  # by all the blocks, for a token
    boundary: int  # a token's state between two blocks
    recompute: bool | None  # None: as few blocks as fit
    passes: int = 1  # that a stage of a pipeline holds at once

    def activations(self, tokens: int, recomputed: int) -> int:
        each = self.kept // self.blocks
        held = each * (self.blocks - recomputed) + self.boundary * recomputed
        return tokens * (self.passes * held + each * WORKING_BLOCKS)

    def recomputed(self, tokens: int) -> int:
        choices = range(self.blocks + 1) if self.recompute is None else [self.blocks * self.recompute]
        for count in choices:
            if (needed := self.fixed + SCRATCH_BYTES + self.activations(tokens, count)) <= self.limit:
                return count
        advice = "turn gradient_checkpointing on, " if self.recompute is False else ""
        raise LtserveError(
            f"a pass over {tokens} tokens needs {mib(needed)}, and training has {mib(self.limit)}; "
            f"{advice}lower max_length or rank, or raise --train-memory"
        )
