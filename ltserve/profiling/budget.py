"""What a job takes on one rank, and how many blocks it must recompute to fit. The plan and the trainer share it."""

from dataclasses import dataclass, field, replace
from typing import Self

from ltserve.profiling.ledger import breakdown
from ltserve.profiling.shape import ModelShape, token_bytes
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.layout import DataParallelism, Layout
from ltserve.spec.memory import Bytes
from ltserve.spec.target import Target
from ltserve.spec.training import BeginJob

LEAST_HEAD_ROWS, LEAST_TRAINED_HEAD_ROWS = 32, 256  # in training

WORKING_BLOCKS = 2
"""A block's passes take up to this many times what it keeps: its outputs, their gradients, and slices being joined."""

REDUCING_COPIES = 2
"""Of a gradient, while FSDP sums it over the ranks."""

GAPS = 1 / 16
"""Between tensors in the arena, for each byte that they take."""


def head_rows(vocab_size: int, target: Target, trains: bool = False) -> int:
    """A head that `trains` adds to all of its gradient for each slice."""
    return max(LEAST_TRAINED_HEAD_ROWS if trains else LEAST_HEAD_ROWS, target.head_rows(vocab_size))


def pack_extra_tokens(shape: ModelShape, parallelism: DataParallelism, full: bool) -> int:
    """Tokens in a pass beside its largest example. One that converts or gathers every weight must repay that."""
    return shape.max_tokens * (4 if full or parallelism.shard == "weights" else 1)


class Shortfall(LtserveError):
    def __init__(self, message: str, needs: int) -> None:
        super().__init__(message)
        self.needs = needs


@dataclass(frozen=True)
class JobSize:
    floats: int  # that train
    tokens: int  # in its largest pass
    recompute: bool | None = None  # None: as few blocks as fit
    moments: int = 2  # that the optimizer keeps
    slots: int = 1  # DPO from an adapter keeps that too
    full: bool = False
    parallelism: DataParallelism = field(default_factory=DataParallelism)

    @classmethod
    def of(cls, order: BeginJob, floats: int, parallelism: DataParallelism) -> Self:
        recipe = order.recipe
        slots = 2 if order.start and recipe.method == "dpo" else 1
        return cls(
            floats, order.tokens, order.recompute, 2 * (recipe.optimizer == "adamw"), slots, recipe.full, parallelism
        )


@dataclass(frozen=True)
class TrainingBudget:
    job: JobSize
    layout: Layout
    rank: int
    own_floats: int  # that train, in this rank's layers
    blocks: int
    kept: int  # bytes, by all the blocks for a token
    width: int
    vocab_size: int
    target: Target

    @classmethod
    def planned(cls, job: JobSize, shape: ModelShape, rank: int) -> Self:
        """The trainer measures what a token keeps. For our own architectures that is close to this."""
        share = shape.ranks[rank]
        ours, whole = (sum(p.size for p in each.projections) for each in (share, shape))
        own, kept = job.floats * ours // max(1, whole), token_bytes(share.projections)
        own = share.weight_bytes // 2 if job.full else own
        return cls(
            job, shape.layout, rank, own, max(1, share.layers), kept, shape.width, shape.vocab_size, shape.target
        )

    def at(self, tokens: int) -> Self:
        return replace(self, job=replace(self.job, tokens=tokens))

    @property
    def state(self) -> Bytes:
        """One of several ranks has the whole adapter and its gradient, its own part of each, and that part's places."""
        whole, own, parallelism = 4 * self.job.floats, 4 * self.own_floats, self.job.parallelism
        shards = parallelism.copies if parallelism.shard else 1
        if self.job.full:
            return full_state(own, own // shards, self.job.moments, parallelism, offloaded=bool(self.target.arch))
        apart = self.layout.size > 1
        return {
            "adapters": self.job.slots * own + apart * (whole + 2 * own),
            "gradients": own + apart * whole,
            "optimizer": self.job.moments * whole // shards,
        }

    def activations(self, recomputed: int) -> int:
        """With what a pass gathers or converts of the weights."""
        each, passes = self.kept // self.blocks, self.layout.pp - self.layout.stage(self.rank)
        held = each * (self.blocks - recomputed) + 2 * 4 * self.width * recomputed
        tokens = -(-self.job.tokens // self.job.parallelism.cp)
        rows = min(tokens, head_rows(self.vocab_size, self.target, self.job.full))
        copies = 4 if self.target.arch else 2  # a GPU also scales and rounds their gradient
        logits = copies * 4 * rows * self.vocab_size // self.layout.tp if passes == 1 else 0
        working = tokens * each * (WORKING_BLOCKS + bool(recomputed))
        if not self.job.full:
            return tokens * passes * held + max(working, logits + tokens * 4 * 4 * self.width)
        head, shard = 4 * self.vocab_size * self.width // self.layout.tp, self.job.parallelism.shard
        gathered = (shard == "weights") * head // 2 + (shard in ("gradients", "weights")) * head
        widened = 0 if self.target.arch else head
        working += REDUCING_COPIES * 4 * self.own_floats // self.blocks * bool(shard)
        passing = tokens * passes * held + max(working, widened + logits + tokens * 4 * 4 * self.width)
        return gathered + max(passing, REDUCING_COPIES * head)

    def total(self, recomputed: int) -> int:
        # safetensors copies an adapter's state twice; no pass runs meanwhile.
        saving = 0 if self.job.full else 2 * (1 + self.job.moments) * 4 * self.job.floats
        here = sum(size for purpose, size in self.state.items() if purpose != "offloaded")
        return here + max(int(self.activations(recomputed) * (1 + GAPS)), saving)

    @property
    def choices(self) -> range:
        """Of blocks to recompute."""
        forced = self.blocks * bool(self.job.recompute)
        return range(self.blocks + 1) if self.job.recompute is None else range(forced, forced + 1)

    @property
    def least(self) -> int:
        return min(map(self.total, self.choices))

    def recomputed(self, limit: int) -> int:
        for count in self.choices:
            if self.total(count) <= limit:
                return count
        state, full = sum(size for purpose, size in self.state.items() if purpose != "offloaded"), self.job.full
        raise Shortfall(
            f"the job needs {mib(self.least)} on a rank, and training has {limit >> 20}MiB: {mib(state)} for the "
            f"{'model' if full else 'adapter'}, its gradient and the optimizer, "
            f"and {mib(self.least - state)} for a pass over {self.job.tokens} tokens; "
            f"{'turn gradient_checkpointing on, ' * (self.job.recompute is False)}"
            + (
                "lower max_length, raise --train-memory, or use --shard weights on more devices"
                if full
                else "lower max_length or rank, or raise --train-memory or --memory"
            ),
            self.least,
        )


def full_state(own: int, shard: int, moments: int, parallelism: DataParallelism, *, offloaded: bool) -> Bytes:
    """From the float32 bytes of a rank's layers, and of its shard of them. Passes read a copy in 16 bits."""
    rounded = 0 if parallelism.shard == "weights" else own // 2
    summing = 0 if parallelism.shard in ("gradients", "weights") else own
    if offloaded:
        return {"weights": rounded, "gradients": summing, "offloaded": (2 + moments) * shard}
    return {"weights": shard + rounded, "gradients": summing or shard, "optimizer": moments * shard}


def out_of_memory(held: Bytes) -> str:
    return f"the job ran out of memory, with {breakdown(held)}; lower max_length or rank, or raise --memory"


def needs(job: JobSize, shape: ModelShape) -> tuple[int, int]:
    """For each rank: the least that will do, and what it takes at full speed."""
    budgets = [TrainingBudget.planned(job, shape, rank) for rank in range(shape.layout.size)]
    return max(each.least for each in budgets), max(each.total(each.choices[0]) for each in budgets)
