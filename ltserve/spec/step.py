"""Messages between the front process and a language model's workers.

Steps are numbered, run in order and are self-contained. Between steps a worker keeps only its cache blocks, the tokens
that it sampled last, and caches of adapters and of the draft model's state.
"""

import struct

import msgspec
from msgspec import Struct

from ltserve.spec.call import Signature
from ltserve.spec.images import ImageTokens
from ltserve.spec.request import Adapter, Sampling, TokenLogprobs
from ltserve.spec.target import Precision

ANSWER_SECONDS = 1800  # the deadline for a worker's start and for each step, however busy the worker is

PENDING = -1
"""A placeholder for the token that the previous step samples for the same sequence, so steps can be sent ahead."""

LONG_ROPE = 1 << 30
"""Added to the positions that a model is given, for a sequence that uses LongRoPE's second set of frequencies."""


class SampleRequest(Struct, frozen=True, array_like=True):
    """How to sample the token that follows a chunk.

    If the chunk ends in `draft` draft tokens, the worker samples at each of their positions too, and keeps the samples
    up to the first that differs from its draft token. The result is the same as decoding one token at a time.
    """

    sampling: Sampling
    logprobs: int | None = None
    history: list[int] = []  # every token up to the chunk's end if a penalty reads them; the last may be PENDING
    prompt_length: int = 0
    banned: list[int] = []
    banned_until: int = 0  # the first position at which a banned token may be sampled
    draft: int = 0
    # A grammar's token bitmask for each sample, lowest bit first. None after PENDING: it follows in `Masks`.
    allowed: list[bytes] | None = []


class PromptLogprobsRequest(Struct, frozen=True, array_like=True):
    """Asks for the logprobs of `targets`, the prompt tokens that follow the chunk's tokens from `offset` on."""

    offset: int
    targets: list[int]
    logprobs: int


class BlockTable(Struct, array_like=True):
    """The blocks that hold a sequence's positions in one cache group."""

    first: int  # the index of `blocks[0]` in the sequence; earlier blocks have left the sliding window
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


Slot = bytes
"""The blocks that hold a recurrent state, as int32. A slot may have a thousand, and every step names it."""


class SavedState(Struct, frozen=True, array_like=True):
    """A slot with the recurrent layers' state after a sequence's first `position` tokens."""

    position: int
    slot: Slot


MAX_SAVES = 4  # in a chunk: its sequence's own slot, and snapshots at a branch, in the prompt and in the reply


class Chunk(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence: a piece of its prompt, or its newest token and any draft tokens."""

    sequence: int
    start: int  # position of the first token
    tokens: list[int]  # the last may be PENDING
    tables: list[BlockTable]  # one for each cache group, with every position that these tokens read or write
    sample: SampleRequest | None = None
    scoring: PromptLogprobsRequest | None = None
    adapter: Adapter | None = None
    long_rope: bool = False  # whether the sequence uses LongRoPE's long factors
    source: Slot = b""  # the recurrent state at `start`; it is not read at position 0
    saves: list[SavedState] = []  # where the state goes; never after a draft token, which may be rejected
    images: list[ImageTokens] = []  # all of the sequence's


class BlockCopy(Struct, frozen=True, array_like=True):
    """Copies a KV block to the host's offload pool, or back."""

    block: int
    host_block: int
    to_host: bool


class PagingPlan(Struct, frozen=True, array_like=True):
    copies: list[BlockCopy]  # to be made in order
    blocks: int  # how many to keep; the memory of later blocks goes back to the system


DRAFT_SEQUENCES, DRAFT_CONTEXT = 4, 2048
"""How many sequences a draft model's cache holds, and the most tokens of each. They bound its memory."""

CONFIDENCE_LEVELS = 5
"""A draft model's probability for its own token is reported as one of this many equal ranges."""


class DraftRequest(Struct, frozen=True, array_like=True):
    """Asks the draft model to continue a sequence, for as long as its tokens are likely enough to be accepted."""

    sequence: int
    origin: int  # the position of the context's first token; the draft model does not see earlier ones
    context: list[int]
    sample: SampleRequest  # as for the next token; a grammar's mask applies only to the first draft token
    limit: int
    chances: list[float]  # that a token is accepted, by confidence level
    floor: float  # drafting stops once the chance that all its tokens are accepted is lower
    stop_ids: frozenset[int] = frozenset()  # and after one of these


class DraftResult(Struct, frozen=True, array_like=True):
    tokens: list[int] = []
    levels: list[int] = []  # each token's confidence level


class StepPlan(Struct, frozen=True, array_like=True, tag=True):
    number: int
    chunks: list[Chunk]  # may be empty if there is `paging`, which is done first
    paging: PagingPlan | None = None
    drafts: list[DraftRequest] = []  # in place of chunks: this step runs only the draft model, on rank 0


class Masks(Struct, frozen=True, array_like=True, tag=True):
    """Grammar masks for a step that was sent ahead. They are computed while its forward pass runs."""

    allowed: dict[int, bytes]  # by sequence id, without the sequences that have ended


class ChunkResult(Struct, array_like=True):
    finite: bool = True  # if False, the other fields and the KV that the chunk wrote are invalid
    tokens: list[int] = []
    scores: list[TokenLogprobs] = []
    prompt_scores: list[TokenLogprobs] = []


class StepResult(Struct, frozen=True, array_like=True, tag=True):
    number: int
    chunks: list[ChunkResult]  # empty on all ranks but one
    kernel_seconds: float
    errors: dict[int, str] = {}  # by chunk, why its adapter could not be loaded; its result and KV are invalid
    seconds: float = 0  # that the step took; in a draft model's step, one of its passes
    drafts: list[DraftResult] = []
    training_seconds: float = 0  # for which the worker trained since the step before


class RankPlacement(Struct, frozen=True):
    """A worker's rank, and how it reaches the other ranks."""

    local_ranks: tuple[int, int] = (0, 1)  # the start and stop of the range of ranks on this host
    rank: int = 0
    shared_fd: int = -1  # memory that the local ranks share
    rendezvous_fd: int = -1  # a file through which they find each other, if there is no `store`
    address: str = ""  # these three are for several hosts: this host's address, and rank 0's TCPStore
    store: tuple[str, int] | None = None
    store_fd: int | None = None
    first_gpu: int = 0  # that of this host's first rank


class PackageHandle(Struct, frozen=True):
    """A package that the front process has open, and that a worker inherits."""

    fd: int
    name: str
    digest: str


class WorkerSpec(Struct, frozen=True):
    """The configuration that a worker is started with."""

    package: PackageHandle
    threads: int
    # The rest is for a language model.
    blocks: int = 0
    adapter_slots: int = 0
    slot_floats: int = 0
    host_blocks: int = 0
    host_slots: int = 0
    arena_bytes: int = 0  # the most that its tensors could ever take
    step_bytes: int | None = None  # the limit on a step's tensors, beside a job's, if --memory is enforced
    train_share: float = 0
    # These four are for a GPU.
    max_sequences: int = 1
    table_width: int = 1
    gpu_bytes: int | None = None  # the limit on the rank's tensors, if --memory is given
    lends_blocks: bool = False  # whether jobs borrow their memory from the KV pool
    precision: Precision = "auto"
    place: RankPlacement = RankPlacement()
    draft: PackageHandle | None = None


class Ready(Struct, frozen=True, array_like=True, tag=True):
    variant: str  # which kernels were loaded, such as avx2
    signature: Signature | None = None  # only for a tensor model
    runtime: int = 0  # bytes taken before the model was loaded; the maximum over the ranks


class FatalError(Struct, frozen=True, array_like=True, tag=True):
    """The child cannot do its job, and starting it again would not help."""

    message: str


FRAME_HEADER = struct.Struct("<I")


def warm_up_plan(cache_groups: int) -> StepPlan:
    tables = [BlockTable(0, [0]) for _ in range(cache_groups)]
    return StepPlan(-1, [Chunk(-1, 0, [0], tables, SampleRequest(Sampling()))])


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
