"""The engine's requests and outputs. They hold only tokens: text is handled in `serving/`."""

from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct

from ltserve.spec.images import PromptImage

FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a token is chosen. The fields apply in the order given here."""

    logit_bias: dict[int, float] = {}
    suppress_tokens: tuple[int, ...] = ()  # never sampled
    repetition_penalty: float = 1.0  # counts the prompt too
    frequency_penalty: float = 0.0  # this and the next count the output alone
    presence_penalty: float = 0.0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # signed 64-bit; the noise depends only on the seed, the choice and the position
    choice: int = 0

    @property
    def reads_history(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


class Adapter(Struct, frozen=True, array_like=True, weakref=True):
    """One version of a LoRA adapter. Its folder stays as it is for as long as the front process holds this object."""

    digest: str
    folder: str  # empty for the current weights of the adapter in training


Proposer = Callable[[bytes], int | None]
"""Given a bitmask, returns a draft token that it allows, or None to end the draft."""


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


class Guide(Protocol):
    """One request's grammar state, for structured output."""

    def allowed(self, propose: Proposer | None = None) -> list[bytes]:
        """Returns a bitmask of the tokens allowed next, and another after each draft token that `propose` gives.

        It may stop early. Draft tokens leave no trace.
        """

    def advance(self, tokens: list[int]) -> str | None:
        """Consumes the sampled tokens. Returns an error message if the grammar cannot continue."""


class Request(Struct, frozen=True):
    """One sequence to continue. Each choice of each prompt is a request of its own."""

    prompt: list[int]
    max_tokens: int  # 0 only scores the prompt
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()  # the end-of-sequence tokens too, unless they are ignored
    min_tokens: int = 0  # until then, `stop_ids` cannot be sampled
    logprobs: int | None = None  # return each new token's logprob, with this many top alternatives
    prompt_logprobs: int | None = None  # the same for the prompt
    first_scored: int = 1  # the first prompt token that gets a logprob; those before may come from the prefix cache
    adapter: Adapter | None = None
    guide: Guide | None = None
    client: str = ""  # the scheduler gives each client a fair share
    background: bool = False  # low priority: it yields to every request that is not background
    prediction: list[int] = []  # what the client expects the reply to be; it is only a source of draft tokens
    images: list[PromptImage] = []
    adapter_slots: int = 1  # how many its adapter takes


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """Log-probabilities as the model gave them, before any bias, penalty or temperature."""

    logprob: float
    top: list[tuple[int, float]]  # likeliest first


class Output(Struct, frozen=True):
    """What one request gained in one step. Only an output that finishes its request may have no token."""

    index: int  # of the request, among those submitted together
    tokens: list[int]  # a stop token is included
    scores: list[TokenLogprobs]  # one for each token, or none if not asked for
    prompt_scores: list[TokenLogprobs]  # in the first output alone: one for each prompt token from `first_scored` on
    cached_tokens: int  # prompt tokens that were found in the prefix cache
    finish_reason: FinishReason | None
