"""A job's memory on one rank, and how many blocks it must recompute to fit. The plan and the trainer share it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from ltserve.package.manifest import Projection
from ltserve.profiling.ledger import breakdown
from ltserve.profiling.shape import ModelShape, token_bytes
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.layout import DataParallelism, Layout, Shard
from ltserve.spec.memory import Bytes
from ltserve.spec.target import Target
from ltserve.spec.training import BeginJob

MIN_HEAD_ROWS, MIN_TRAINED_HEAD_ROWS = 32, 256  # rows of logits in a chunk of the loss, for a frozen and a trained head

MICROBATCHES_PER_RANK = 8  # in one command, after which the data-parallel ranks wait for each other
MICROBATCHES_PER_STAGE = 7  # in one command, for each stage past the first: the bubble is then an eighth
WORKING_BLOCKS = 2  # a running block takes this many times what it saves: outputs, gradients and slices being joined
REDUCING_COPIES = 2  # copies of a gradient that exist while FSDP reduces it over the ranks
GAPS = 1 / 16  # bytes lost between tensors in the arena, for each byte that they take
EXTRA_BYTES = 16 << 30  # for the saved inputs of a pass's extra tokens, or a large model could never fit


def head_rows(vocab_size: int, target: Target, trains: bool = False) -> int:
    """Rows of logits to compute at once. A head that `trains` gets more, as each chunk adds to its whole gradient."""
    return max(MIN_TRAINED_HEAD_ROWS if trains else MIN_HEAD_ROWS, target.head_rows(vocab_size))


def microbatch_extra_tokens(shape: ModelShape, parallelism: DataParallelism, full: bool) -> int:
    """Tokens packed beside a pass's longest example. A pass that converts or gathers every weight gets more."""
    if not full and parallelism.shard != "weights":
        return shape.max_tokens
    kept = 8 * shape.hidden_size * sum(share.layers for share in shape.ranks) // shape.layout.tp  # for each token
    return max(shape.max_tokens, min(4 * shape.max_tokens, EXTRA_BYTES // max(1, kept)))


def passes_per_command(layout: Layout, parallelism: DataParallelism) -> int:
    """How many microbatches a data-parallel rank gets at a time."""
    return max(1 + MICROBATCHES_PER_STAGE * (layout.pp - 1), MICROBATCHES_PER_RANK * (parallelism.dp > 1))


class Shortfall(LtserveError):
    """A job does not fit in its memory. It `needs` at least this many bytes on a rank."""

    def __init__(self, message: str, needs: int) -> None:
        super().__init__(message)
        self.needs = needs


@dataclass(frozen=True)
class JobSize:
    floats: int  # trainable parameters
    tokens: int  # in its largest pass
    recompute: bool | None = None  # None recomputes as few blocks as the memory allows
    moments: int = 2  # values that the optimizer keeps for each parameter
    slots: int = 1  # adapter slots; a job that compares with its starting adapter keeps that too
    full: bool = False
    parallelism: DataParallelism = field(default_factory=DataParallelism)

    @classmethod
    def of(cls, command: BeginJob, floats: int, parallelism: DataParallelism) -> Self:
        recipe = command.recipe
        slots = 2 if command.start and recipe.has_reference else 1
        moments = {"adamw": 2, "muon": 1 + recipe.full, "sgd": 0}[recipe.optimizer]
        return cls(floats, command.tokens, command.recompute, moments, slots, recipe.full, parallelism)


def is_rearranged(layout: Layout, projections: list[Projection]) -> bool:
    """Whether a rank's slot is laid out differently from the adapter, which then needs tensors of its own."""
    return layout.size > 1 or any(each.rows or each.per_head or each.split for each in projections)


@dataclass(frozen=True)
class TrainingBudget:
    job: JobSize
    layout: Layout
    rank: int
    own_floats: int  # trainable parameters in this rank's layers
    blocks: int
    kept: int  # bytes that all the blocks save for the backward pass, for each token
    hidden_size: int
    vocab_size: int
    target: Target
    rearranged: bool  # see `is_rearranged`
    spread_floats: int = 0  # the weights of this rank's experts, if data-parallel ranks divide them
    spread_copies: int = 1  # how many ranks then hold the same ones

    @classmethod
    def planned(cls, job: JobSize, shape: ModelShape, rank: int) -> Self:
        """Estimates the budget from the shape. The trainer measures `kept`, which is close for built-in models."""
        share = shape.ranks[rank]
        ours, whole = (sum(p.size for p in each.projections) for each in (share, shape))
        own, kept = job.floats * ours // max(1, whole), token_bytes(share.projections)
        own = share.weight_bytes // 2 if job.full else own
        model = max(1, share.layers), kept, shape.hidden_size, shape.vocab_size, shape.target
        spread = share.spread_bytes // 2, job.parallelism.dp_cp_size // shape.expert_ranks(job.parallelism)
        return cls(job, shape.layout, rank, own, *model, is_rearranged(shape.layout, share.projections), *spread)

    def at(self, tokens: int) -> Self:
        return replace(self, job=replace(self.job, tokens=tokens))

    @property
    def state(self) -> Bytes:
        """Memory kept between steps. A rearranged slot comes with the whole adapter, its gradient, and indices."""
        whole, own, parallelism = 4 * self.job.floats, 4 * self.own_floats, self.job.parallelism
        shards = parallelism.dp_cp_size if parallelism.shard else 1
        if self.job.full:
            spread, moments = 4 * self.spread_floats, self.job.moments
            state = Counter(full_state(own - spread, (own - spread) // shards, moments, parallelism.shard))
            state.update(full_state(spread, spread // min(shards, self.spread_copies), moments, None))
            return dict(state)
        return {
            "adapters": self.job.slots * own + self.rearranged * (whole + 2 * own),
            "gradients": own + self.rearranged * whole,
            "optimizer": self.job.moments * whole // shards,
        }

    def activations(self, recomputed: int) -> int:
        """Peak bytes of a forward and backward pass, including the weights that it gathers or converts."""
        each, passes = self.kept // self.blocks, self.layout.pp - self.layout.stage(self.rank)
        held = each * (self.blocks - recomputed) + 2 * 4 * self.hidden_size * recomputed
        tokens = -(-self.job.tokens // self.job.parallelism.cp)
        rows = min(tokens, head_rows(self.vocab_size, self.target, self.job.full))
        copies = 4 if self.target.arch else 2  # a GPU also scales and rounds their gradient
        logits = copies * 4 * rows * self.vocab_size // self.layout.tp if passes == 1 else 0
        working = tokens * each * (WORKING_BLOCKS + bool(recomputed))
        if not self.job.full:
            return tokens * passes * held + max(working, logits + tokens * 4 * 4 * self.hidden_size)
        head, shard = 4 * self.vocab_size * self.hidden_size // self.layout.tp, self.job.parallelism.shard
        gathered = (shard == "weights") * head // 2 + (shard in ("gradients", "weights")) * head
        widened = 0 if self.target.arch else head
        working += REDUCING_COPIES * 4 * self.own_floats // self.blocks * bool(shard)
        gathered += (shard == "weights") * 2 * self.own_floats // self.blocks  # the block that is prefetched
        passing = tokens * passes * held + max(working, widened + logits + tokens * 4 * 4 * self.hidden_size)
        return gathered + max(passing, REDUCING_COPIES * head)

    def total(self, recomputed: int) -> int:
        # safetensors copies an adapter's state twice; no pass runs meanwhile.
        saving = 0 if self.job.full else 2 * (1 + self.job.moments) * 4 * self.job.floats
        return sum(self.state.values()) + max(int(self.activations(recomputed) * (1 + GAPS)), saving)

    @property
    def recompute_options(self) -> range:
        """The numbers of blocks that this job may recompute."""
        forced = self.blocks * bool(self.job.recompute)
        return range(self.blocks + 1) if self.job.recompute is None else range(forced, forced + 1)

    @property
    def least(self) -> int:
        return min(map(self.total, self.recompute_options))

    def recomputed(self, limit: int) -> int:
        """The fewest blocks to recompute for the job to fit in `limit` bytes."""
        for count in self.recompute_options:
            if self.total(count) <= limit:
                return count
        state, full = sum(self.state.values()), self.job.full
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


def full_state(own: int, shard: int, moments: int, stage: Shard | None) -> Bytes:
    """Full fine-tuning's state, from the float32 bytes of a rank's layers and shard. Passes read a 16-bit copy."""
    rounded = 0 if stage == "weights" else own // 2
    summing = 0 if stage in ("gradients", "weights") else own
    return {"weights": shard + rounded, "gradients": summing or shard, "optimizer": moments * shard}


def out_of_memory(held: Bytes) -> str:
    return f"the job ran out of memory, with {breakdown(held)}; lower max_length or rank, or raise --memory"


def needs(job: JobSize, shape: ModelShape) -> tuple[int, int]:
    """The bytes that a job needs on each rank: the minimum, and the amount at which it runs at full speed."""
    budgets = [TrainingBudget.planned(job, shape, rank) for rank in range(shape.layout.size)]
    return max(each.least for each in budgets), max(each.total(each.recompute_options[0]) for each in budgets)
