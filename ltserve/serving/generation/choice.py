"""One choice of a completion: the engine's tokens in, text out."""

from functools import reduce
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from ltserve.serving.generation.params import GenerationParams
from ltserve.spec.request import FinishReason, Output, Score
from ltserve.text.detokenizer import Detokenizer
from ltserve.text.reply_parser import CallDelta, ParsedReply, ReplyFormat, ReplyParser
from ltserve.text.stops import StopScanner
from ltserve.text.tokenizer import Tokenizer
from ltserve.text.tools import PYTHON_TAG, control_marks


class Echo(Struct, frozen=True):
    text: str
    offsets: list[int]  # where each of the prompt's tokens begins


class Prompt(Struct, frozen=True):
    ids: list[int]
    continued: bool  # a completion carries on its prompt's text; a chat reply starts its own
    echo: Echo | None = None
    reply_format: ReplyFormat = ReplyFormat()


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
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.scored += later.scored
        self.finish_reason = later.finish_reason
        self.reasoning += later.reasoning
        self.add_calls(later.calls)

    def add_calls(self, calls: list[CallDelta]) -> None:
        for call in calls:
            if self.calls and self.calls[-1].index == call.index:
                self.calls[-1] = replace(self.calls[-1], arguments=self.calls[-1].arguments + call.arguments)
            else:
                self.calls.append(call)


class Choice:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, params: GenerationParams, *, scored: bool) -> None:
        self.generated_tokens = self.reasoning_tokens = 0
        self.finished = False
        self._prompt_ids = prompt.ids
        self._params = params
        self._scored = scored
        reply_format = prompt.reply_format
        self._hidden_ids = (
            tokenizer.control_ids if params.skip_special_tokens or reply_format.formatted else frozenset()
        )
        self._reader: ReplyParser | None = None
        self._stand_ins: dict[int, str] = {}
        if reply_format.tool_format or reply_format.thinking or reply_format.may_think:
            # Lone surrogates, which no decoded text has.
            marks = {mark: (token, chr(0xD800 + i)) for i, (mark, token) in enumerate(control_marks(tokenizer).items())}
            self._stand_ins = {token: "" if mark == PYTHON_TAG else sign for mark, (token, sign) in marks.items()}
            self._strays = {ord(sign): mark * (token not in self._hidden_ids) for mark, (token, sign) in marks.items()}
            self._reader = ReplyParser(reply_format, {mark: sign for mark, (_, sign) in marks.items()})
        self._stop_signs, stops = _signed_stops(params.stop_strings, tokenizer, self._hidden_ids)
        self._stops = StopScanner(stops, keep_match=params.include_stop_str_in_output)
        self._detokenizer = Detokenizer(tokenizer, verbatim=reply_format.formatted)
        self._unsent_echo = prompt.echo
        self._offset = 0
        if prompt.continued:
            self._detokenizer.resume_after(prompt.ids)

    def advance(self, output: Output) -> Delta:
        """The delta finishes before the output does if a stop string matched."""
        delta = self._advance(output)
        if self._stop_signs:
            delta.text = delta.text.translate(dict.fromkeys(map(ord, self._stop_signs.values())))
        self.finished = bool(delta.finish_reason)
        return delta

    def _advance(self, output: Output) -> Delta:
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
            hidden = token in self._hidden_ids and token not in self._stand_ins
            if ends_on_stop_token and i == len(output.tokens) - 1:
                continue
            if hidden:
                if token in self._stop_signs and self._add(delta, ParsedReply(text=self._stop_signs[token])):
                    return delta
                continue
            text = self._stand_ins[token] if token in self._stand_ins else self._detokenizer.add(token)
            self._offset += len(text)
            parts = self._reader.add(text) if self._reader else ParsedReply(text=text)
            self.reasoning_tokens += bool(self._reader and self._reader.thinking)
            if self._add(delta, parts):
                return delta

        if delta.finish_reason:
            self._finish(delta)
        return delta

    def _add(self, delta: Delta, parts: ParsedReply) -> bool:
        """Whether a stop string has matched. Only the text is searched."""
        if self._stand_ins:  # where they marked nothing
            parts = ParsedReply(
                parts.reasoning.translate(self._strays), parts.text.translate(self._strays), parts.calls
            )
        delta.reasoning += parts.reasoning
        delta.text += self._stops.add(parts.text, may_stop=self.generated_tokens > self._params.min_tokens)
        if self._stops.stopped:
            delta.finish_reason = "stop"
        elif parts.calls:
            delta.text += self._stops.finish()
            delta.add_calls(parts.calls)
        return self._stops.stopped

    def _finish(self, delta: Delta) -> None:
        if self._reader and self._add(delta, self._reader.finish()):
            return
        delta.text += self._stops.finish()
        if not (reader := self._reader) or not (reader.thinking or reader.calls or reader.calling):
            delta.text += self._detokenizer.finish()
        elif reader.calling:
            delta.finish_reason = "length"
        elif reader.calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"


def _signed_stops(stops: list[str], tokenizer: Tokenizer, hidden: frozenset[int]) -> tuple[dict[int, str], list[str]]:
    """A stop string may spell a control token, which is left out of the text.

    Each such token gets a sign that no decoded text has, a lone surrogate, for the search to see in its place. Returns
    the signs by token, and the stop strings both as given and as written with the signs.
    """
    spelled = tokenizer.control_tokens_in("\n".join(stops))
    spellings = sorted((text for text, token in spelled.items() if token in hidden), key=len, reverse=True)
    signs = dict(zip(spellings, map(chr, range(0xD900, 0xE000)), strict=False))
    signed = [reduce(lambda text, pair: text.replace(*pair), signs.items(), stop) for stop in stops]
    return {spelled[text]: sign for text, sign in signs.items()}, list(dict.fromkeys(stops + signed))
