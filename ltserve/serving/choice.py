"""One choice of a completion: the engine's tokens in, text out."""

from msgspec import Struct

from ltserve.serving.params import GenerationParams
from ltserve.spec.request import FinishReason, Output, Score
from ltserve.text.detokenizer import Detokenizer
from ltserve.text.stops import StopScanner
from ltserve.text.tokenizer import Tokenizer


class Echo(Struct, frozen=True):
    text: str
    offsets: list[int]  # where each of the prompt's tokens begins


class Prompt(Struct, frozen=True):
    ids: list[int]
    continued: bool  # a completion carries on its prompt's text; a chat reply starts its own
    echo: Echo | None = None


class ScoredToken(Struct, frozen=True):
    id: int
    offset: int  # in characters, from the start of the choice's text
    score: Score | None  # nothing predicts a prompt's first token


class Delta(Struct):
    """What a choice gained. Text may lag its tokens, while it could still turn out to be a stop string."""

    index: int
    text: str
    token_ids: list[int]  # generated ones alone
    scored: list[ScoredToken]  # an echoed prompt's too
    finish_reason: FinishReason | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.scored += later.scored
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, params: GenerationParams, *, scored: bool) -> None:
        self.generated_tokens = 0
        self._prompt_ids = prompt.ids
        self._params = params
        self._scored = scored
        self._hidden_ids = tokenizer.control_ids if params.skip_special_tokens else frozenset()
        self._stops = StopScanner(params.stop_strings, keep_match=params.include_stop_str_in_output)
        self._detokenizer = Detokenizer(tokenizer)
        self._unsent_echo = prompt.echo
        self._offset = 0
        if prompt.continued:
            self._detokenizer.resume_after(prompt.ids)

    def advance(self, output: Output) -> Delta:
        """The delta finishes before the output does if a stop string matched."""
        delta = Delta(output.index, "", [], [], output.finish_reason)
        if echo := self._unsent_echo:
            self._unsent_echo = None
            delta.text, self._offset = echo.text, len(echo.text)
            if self._scored:
                scores = [None, *output.prompt_scores]
                delta.scored = [ScoredToken(*row) for row in zip(self._prompt_ids, echo.offsets, scores, strict=True)]

        ends_on_stop_token = output.finish_reason == "stop" and not self._params.include_stop_str_in_output
        for i, token in enumerate(output.tokens):
            self.generated_tokens += 1
            delta.token_ids.append(token)
            if self._scored:
                delta.scored.append(ScoredToken(token, self._offset, output.scores[i]))
            if token in self._hidden_ids or (ends_on_stop_token and i == len(output.tokens) - 1):
                continue
            text = self._detokenizer.add(token)
            self._offset += len(text)
            delta.text += self._stops.add(text, may_stop=self.generated_tokens > self._params.min_tokens)
            if self._stops.stopped:
                delta.finish_reason = "stop"
                return delta

        if delta.finish_reason:
            delta.text += self._stops.finish() + self._detokenizer.finish()
        return delta
