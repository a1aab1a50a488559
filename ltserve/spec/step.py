"""What the front process and a worker say to each other.

Steps are numbered, run in order and self-contained: between them a worker keeps only its KV pages, the tokens
that it sampled last, and a cache of adapters.
"""

import struct

import msgspec
from msgspec import Struct

from ltserve.spec.call import Signature
from ltserve.spec.request import Adapter, Sampling, Score
from ltserve.spec.target import Precision

ANSWER_SECONDS = 1800
"""For a worker's start and for each step, however busy it is."""

PENDING = -1
"""Stands for the token that the previous step sampled for the same sequence, so that steps can be sent ahead."""


class SampleRequest(Struct, frozen=True, array_like=True):
    """Sample the token that follows a chunk.

    If its last `draft` tokens are guesses, sample before each of them too, and keep the samples up to the first that
    differs from its guess. They are the tokens that a step for each would have given.
    """

    sampling: Sampling
    logprobs: int | None = None
    history: list[int] = []  # every token up to the chunk's end if a penalty reads them; the last may be PENDING
    prompt_length: int = 0
    banned: list[int] = []
    banned_until: int = 0  # the first position that may hold one of them
    draft: int = 0
    # Under a grammar, for each sample: a bit for each token, the first in the lowest. After PENDING, `Masks` has it.
    allowed: list[bytes] | None = []


class Scoring(Struct, frozen=True, array_like=True):
    """Score `targets`, which follow the chunk's tokens from `offset` on."""

    offset: int
    targets: list[int]
    logprobs: int


class BlockTable(Struct, array_like=True):
    """The blocks that hold a sequence's positions in one cache group."""

    first: int  # how many earlier ones have left the group's sliding window
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class Chunk(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence: a piece of its prompt, or its newest token."""

    sequence: int
    start: int  # position of the first token
    tokens: list[int]  # the last may be PENDING
    tables: list[BlockTable]  # one for each cache group, with every position that these tokens read or write
    draw: SampleRequest | None = None
    scoring: Scoring | None = None
    adapter: Adapter | None = None


class BlockCopy(Struct, frozen=True, array_like=True):
    """Copy a KV block to a place in the host's pool, or back."""

    block: int
    place: int
    to_host: bool


class PagingPlan(Struct, frozen=True, array_like=True):
    moves: list[BlockCopy]  # in order
    blocks: int  # those from here on are then unused, and their memory goes back to the system


class StepPlan(Struct, frozen=True, array_like=True, tag=True):
    number: int
    chunks: list[Chunk]  # there may be none beside `paging`, which comes first
    paging: PagingPlan | None = None


class Masks(Struct, frozen=True, array_like=True, tag=True):
    """For the step that was sent ahead, once the tokens before it are known. Its forward pass runs meanwhile."""

    allowed: dict[int, bytes]  # by sequence, but for those that have ended


class ChunkResult(Struct, array_like=True):
    finite: bool = True  # if not, the rest means nothing, and neither does the KV that the chunk wrote
    tokens: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []


class StepResult(Struct, frozen=True, array_like=True, tag=True):
    number: int
    chunks: list[ChunkResult]  # of several ranks, only one gives them
    kernel_seconds: float
    faults: dict[int, str] = {}  # the chunks whose adapters could not be loaded; their results and KV mean nothing


class RankPlacement(Struct, frozen=True):
    """Where a worker stands among the ranks."""

    neighbours: tuple[int, int] = (0, 1)  # the first and the end of those on its host
    rank: int = 0
    shared_fd: int = -1  # their memory
    rendezvous_fd: int = -1  # a file for them to find each other through, if there is no `store`
    address: str = ""  # these three are for several hosts: its own, and that of the store that rank 0 keeps
    store: tuple[str, int] | None = None
    store_fd: int | None = None


class WorkerSpec(Struct, frozen=True):
    """A worker's orders at its start."""

    package_fd: int
    package_name: str
    package_digest: str
    threads: int
    # The rest is for a language model.
    blocks: int = 0
    adapter_slots: int = 0
    slot_floats: int = 0
    host_blocks: int = 0
    host_slots: int = 0
    arena_bytes: int = 0  # the most that its tensors could ever take
    step_bytes: int | None = None  # that they may take beside a job's, if there is a promise to keep
    train_share: float = 0
    # These four are for a GPU.
    max_sequences: int = 1
    table_width: int = 1
    gpu_bytes: int | None = None  # that torch may take, if there is a promise to keep
    precision: Precision = "auto"
    place: RankPlacement = RankPlacement()


class Ready(Struct, frozen=True, array_like=True, tag=True):
    variant: str  # of the kernels
    signature: Signature | None = None  # of a tensor model
    runtime: int = 0  # bytes, of the rank with the most


class FatalError(Struct, frozen=True, array_like=True, tag=True):
    """The child cannot do its job, and starting it again would not help."""

    message: str


FRAME_HEADER = struct.Struct("<I")


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
