"""A fine-tuning job's settings, and the commands and results that pass between its driver and its trainers.

The driver owns the data, its order and the schedule. A trainer executes one command at a time, and answers each.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from ltserve.spec.images import ImageTokens
from ltserve.spec.request import Adapter

ServedMethod = Literal["supervised", "dpo"]
Method = Literal["supervised", "dpo", "grpo"]  # the last runs the user's code, so only `lt-tune` has it
Schedule = Literal["linear", "cosine", "constant"]
Optimizer = Literal["adamw", "muon", "sgd"]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
MAX_RANK = 512
JOB_PREFIX = "ft:"  # starts the name of every model that a server's job has made

ColumnRole = Literal["prompt", "completion", "system", "input", "chosen", "rejected", "text", "messages", "tools"]
Columns = dict[ColumnRole, Annotated[str, Meta(min_length=1, max_length=256)]]


class DataSource(Struct, frozen=True):
    """Where training data is."""

    location: str  # a file, a dataset's folder, or a dataset's id on the hub
    name: str = ""  # an upload's own file name, whose extension may tell its format
    split: str | None = None
    subset: str | None = None
    default_split: str = "train"
    may_name_files: bool = False  # whether images may be paths, which an upload's must never be


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """Hyperparameters as the user gave them. None means "auto"."""

    n_epochs: Annotated[int, Meta(ge=1, le=50)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=256)] | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=100)] | None = None
    learning_rate_multiplier: Annotated[float, Meta(gt=0, le=100)] | None = None
    beta: Annotated[float, Meta(gt=0, le=2)] | None = None
    rank: Annotated[int, Meta(ge=1, le=MAX_RANK)] | None = None
    alpha: Annotated[float, Meta(gt=0, le=1e4)] | None = None
    dropout: Annotated[float, Meta(ge=0, lt=1)] | None = None
    target_modules: (
        Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(min_length=1, max_length=4096)] | None
    ) = None
    max_length: Annotated[int, Meta(ge=2, lt=2**31)] | None = None
    warmup_steps: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    schedule: Schedule | None = None
    optimizer: Optimizer | None = None
    weight_decay: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_grad_norm: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    checkpoint_steps: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    early_stopping_patience: Annotated[int, Meta(ge=0, le=1000)] | None = None
    gradient_checkpointing: bool | None = None
    router_aux_loss_coef: Annotated[float, Meta(ge=0, le=10)] | None = None
    allow_empty_answers: bool | None = None
    columns: Columns | None = None
    validation_split: Annotated[float, Meta(gt=0, lt=1)] | None = None


class GrpoSettings(Struct, frozen=True, omit_defaults=True):
    function: str  # the reward function's name, and a digest of its file
    samples: int  # for each prompt
    max_tokens: int  # in each sample
    updates: int  # optimizer updates for each batch of samples
    clip: float
    kl_coef: float = 0  # the weight of the KL divergence from the model that the job started from


class Recipe(Struct, frozen=True):
    """Every setting that shapes the result, with none left to "auto"."""

    method: Method
    seed: int
    n_epochs: int
    batch_size: int
    learning_rate: float  # at its peak, before the multiplier
    learning_rate_multiplier: float
    beta: float
    rank: int
    alpha: float
    dropout: float
    target_modules: list[str] | str
    max_length: int
    warmup_steps: int
    schedule: Schedule
    optimizer: Optimizer
    weight_decay: float
    max_grad_norm: float  # 0 does not clip
    checkpoint_steps: int
    early_stopping_patience: int  # 0 never stops early
    router_aux_loss_coef: float = 0
    full: bool = False  # every weight trains, and there is no adapter
    rewards: GrpoSettings | None = None

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares with the model that the job started from."""
        return self.method == "dpo" or bool(self.rewards and self.rewards.kl_coef)


class PackedSequence(Struct, frozen=True, array_like=True):
    """One sequence, or "row", of a packed microbatch. Its last token is only a target, never an input."""

    tokens: list[int]
    label_positions: list[int]  # the indices of the tokens that are trained on
    shared: int  # the length of the prefix that it shares with the previous row
    advantage: float = 0  # this and `sampled` are for GRPO
    sampled: list[float] = []  # each label's log-probability when it was drawn
    long_rope: bool = False  # whether it is long enough for LongRoPE's long factors
    images: list[ImageTokens] = []

    @property
    def num_inputs(self) -> int:
        """The number of input tokens that this row adds to its microbatch."""
        return len(self.tokens) - 1 - self.shared


def input_tokens(microbatch: Sequence[PackedSequence]) -> int:
    """The number of tokens that the model reads in this microbatch."""
    return sum(row.num_inputs for row in microbatch)


class BeginJob(Struct, frozen=True, array_like=True, tag=True):
    recipe: Recipe
    start: Adapter | None  # also the reference model
    state: str | None  # a file that SaveState wrote
    tokens: int  # in the largest microbatch
    recompute: bool | None  # whether to recompute activations; None means as far as memory demands
    memory: int = 0  # for each rank


class ForwardBackward(Struct, frozen=True, array_like=True, tag=True):
    """Add `weight` times the gradient of the rows' summed loss. In DPO, rows come in pairs, the preferred first."""

    microbatches: list[list[PackedSequence]]  # several keep a pipeline's stages busy
    weight: float | None  # None runs only the forward pass
    # The step, and the index of the first microbatch in it. With the seed, they decide the dropout masks.
    first_microbatch: tuple[int, int] = (0, 0)
    tokens: int = 0  # in the largest microbatch of any rank that must recompute the same blocks as this one


class OptimizerStep(Struct, frozen=True, array_like=True, tag=True):
    step: int  # from 1
    learning_rate: float
    gradients: list[str] = []  # files from `SaveGradient`, whose sum replaces this trainer's own gradient


class SaveGradient(Struct, frozen=True, array_like=True, tag=True):
    """Write the collected gradient, for the other engines of a data-parallel GRPO job."""

    path: str


class SaveState(Struct, frozen=True, array_like=True, tag=True):
    path: str


class SaveModel(Struct, frozen=True, array_like=True, tag=True):
    """Write the adapter, or the whole checkpoint after full fine-tuning."""

    folder: str
    record: str  # JSON


class EndJob(Struct, frozen=True, array_like=True, tag=True):
    pass


TrainCommand = BeginJob | ForwardBackward | OptimizerStep | SaveGradient | SaveState | SaveModel | EndJob


class TrainResult(Struct, frozen=True, array_like=True, tag=True):
    error: str | None = None  # why the job cannot go on
    job_lost: bool = False  # the worker that had the job's state has crashed
    loss: float = 0  # summed
    correct: int = 0  # labels that were the likeliest token, or pairs whose preferred answer was the likelier
    gradient_norm: float = 0  # before clipping
    note: str = ""  # for the user
    needed_bytes: int = 0  # the bytes needed on each rank, if `BeginJob` granted too few
    ratio_error: float = 0  # in GRPO, how far any label's importance ratio is from one

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Combines the results of several microbatches, or of several ranks."""
        return cls(
            error=next((part.error for part in parts if part.error), None),
            job_lost=any(part.job_lost for part in parts),
            loss=sum(part.loss for part in parts),
            correct=sum(part.correct for part in parts),
            gradient_norm=parts[0].gradient_norm if parts else 0,
            note=parts[0].note if parts else "",
            needed_bytes=max((part.needed_bytes for part in parts), default=0),
            ratio_error=max((part.ratio_error for part in parts), default=0),
        )
