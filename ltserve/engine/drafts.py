"""Drafts one sequence's next tokens, and learns how often each kind of draft token is accepted.

Each token comes from whichever source is likeliest to be right: the grammar, the client's prediction, an n-gram seen
earlier in the sequence, or the draft model. A draft is scored against the tokens that follow, whether or not it was
sent, so the sources that cost nothing are judged even while they are not used.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ltserve.engine.lookup import MAX_MATCH, Prediction, as_text, longest_match
from ltserve.spec.request import Request, allows
from ltserve.spec.step import CONFIDENCE_LEVELS, DraftResult

LEAST_CHANCE = 0.15  # a draft ends here, since a token that is less likely to be accepted rarely pays
FEW_CHOICES = 32  # if a grammar allows no more tokens than this, the one that was seen last is worth a guess
RECENT_TOKENS = 256  # how far back to look for that one

Source = Literal["grammar", "prediction", "ngram", "model"]
Kind = tuple[Source, int]
"""A source and its evidence: a match's length, or a confidence level. For a grammar, 1 if it forces the token."""

# The chance of acceptance that a request starts with, by evidence, and how many trials that counts as.
_PRIORS: dict[Source, list[float]] = {
    "grammar": [0.6, 1],
    "prediction": [0, 0.3, 0.55, 0.7, 0.8, 0.8, 0.85, 0.85, 0.95],
    "ngram": [0, 0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.85],
    "model": [0.25, 0.4, 0.55, 0.75, 0.93],
}
_PRIOR_TRIALS = 4
_MEMORY = 0.95  # what remains of earlier trials after each new one


@dataclass(slots=True)
class Acceptance:
    """The recent trials of one kind of draft token."""

    accepted: float = 0
    trials: float = 0

    def chance(self, prior: float) -> float:
        return (self.accepted + prior * _PRIOR_TRIALS) / (self.trials + _PRIOR_TRIALS)

    def record(self, accepted: bool) -> None:
        self.forget(_MEMORY)
        self.accepted, self.trials = self.accepted + accepted, self.trials + 1

    def forget(self, remaining: float) -> None:
        self.accepted, self.trials = self.accepted * remaining, self.trials * remaining


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)  # a grammar's, before each token and after the last
    chances: list[float] = field(default_factory=list)  # that each token is accepted, and so are all before it

    def cut(self, count: int) -> "Draft":
        return Draft(self.tokens[:count], self.masks[: count + 1], self.chances[:count])


class _Guess(NamedTuple):
    token: int
    kind: Kind


class Drafter:
    def __init__(self, request: Request) -> None:
        self._request, self._text = request, ""
        self._prediction = Prediction(request.prompt, request.prediction) if request.prediction else None
        self._by_kind: dict[Kind, Acceptance] = defaultdict(Acceptance)
        self.model_acceptance = Acceptance()  # of all the draft model's tokens
        self.model_draft: DraftResult | None = None  # what the draft model has proposed for the current tokens
        self.model_origin: int | None = None  # where the draft model's context starts, once it has been asked
        self._draft: Draft | None = None
        self._unscored: list[list[_Guess]] = []  # every source's guess for each position of the latest draft

    @property
    def model_chances(self) -> list[float]:
        return [self._chance(("model", level)) for level in range(CONFIDENCE_LEVELS)]

    def add_model_draft(self, result: DraftResult) -> None:
        self.model_draft, self._draft = result, None

    def propose(self, tokens: list[int], limit: int) -> Draft:
        """Returns a draft of up to `limit` tokens. Between calls, `tokens` may only grow."""
        if len(tokens) > len(self._text):
            self._advance(tokens)
        self._draft = self._draft or self._build(limit)
        return self._draft.cut(limit)

    def _advance(self, tokens: list[int]) -> None:
        new, drafted = tokens[len(self._text) :], self._draft.tokens if self._draft else []
        for i, (token, guesses) in enumerate(zip(new, self._unscored, strict=False)):
            for guess in guesses:
                self._by_kind[guess.kind].record(guess.token == token)
                if guess.kind[0] == "model":
                    self.model_acceptance.record(guess.token == token)
            if drafted[i : i + 1] != [token]:
                break
        if self._prediction:
            self._prediction.advance(tokens[max(len(self._text), len(self._request.prompt)) :])
        self._text += as_text(new)
        self._draft = self.model_draft = None

    def _build(self, limit: int) -> Draft:
        draft, self._unscored = Draft(), []

        def extend(mask: bytes = b"") -> int | None:
            if len(draft.tokens) == limit:
                return None
            self._unscored.append(guesses := list(self._guesses(draft.tokens, mask)))
            if not (best := max(guesses, key=lambda guess: self._chance(guess.kind), default=None)):
                return None
            chance = self._chance(best.kind) * (draft.chances[-1] if draft.chances else 1)
            if chance < LEAST_CHANCE or best.token in self._request.stop_ids:  # nothing follows a stop token
                return None
            draft.tokens.append(best.token)
            draft.chances.append(chance)
            return best.token

        if guide := self._request.guide:
            draft.masks = guide.allowed(extend)
            return draft.cut(len(draft.masks) - 1)
        while extend() is not None:
            pass
        return draft

    def _guesses(self, drafted: list[int], mask: bytes) -> Iterator[_Guess]:
        """Yields each source's guess for the token after `drafted`, if the grammar allows it."""
        choices = (bits := int.from_bytes(mask, "little")).bit_count()
        if choices == 1:
            yield _Guess(bits.bit_length() - 1, ("grammar", 1))
            return
        guesses = [guess for guess in self._unconstrained(drafted) if not mask or allows(mask, guess.token)]
        yield from guesses
        if 0 < choices <= FEW_CHOICES:
            recent = map(ord, reversed(self._text[-RECENT_TOKENS:] + as_text(drafted)))
            if (token := next((token for token in recent if allows(mask, token)), None)) is not None:
                yield _Guess(token, ("grammar", 0))

    def _unconstrained(self, drafted: list[int]) -> Iterator[_Guess]:
        count, ahead, text = len(drafted), as_text(drafted), self._text
        if (model := self.model_draft) and len(model.tokens) > count and model.tokens[:count] == drafted:
            yield _Guess(model.tokens[count], ("model", model.levels[count]))
        if self._prediction and (match := self._prediction.match(ahead)).length:
            yield _Guess(ord(self._prediction.text[match.end]), ("prediction", match.length))
        if (match := longest_match(text[-MAX_MATCH:] + ahead, lambda ngram: text.rfind(ngram, 0, -1))).length:
            yield _Guess(ord(text[match.end]), ("ngram", match.length))

    def _chance(self, kind: Kind) -> float:
        source, evidence = kind
        return self._by_kind[kind].chance(_PRIORS[source][evidence])
