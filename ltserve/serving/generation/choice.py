"""Turns the engine's tokens for one choice of a completion into text, reasoning and tool calls."""

from functools import reduce
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from ltserve.serving.generation.params import GenerationParams
from ltserve.spec.images import PromptImage
from ltserve.spec.request import FinishReason, Output, TokenLogprobs
from ltserve.text.detokenizer import Detokenizer
from ltserve.text.reply_parser import CallDelta, ParsedReply, ReplyFormat, ReplyParser
from ltserve.text.stops import StopScanner
from ltserve.text.tokenizer import Tokenizer
from ltserve.text.tools import PYTHON_TAG


class Echo(Struct, frozen=True):
    text: str
    offsets: list[int]  # where each of the prompt's tokens begins
    first_scored: int = 1


class Prompt(Struct, frozen=True):
    ids: list[int]
    continued: bool  # whether the reply continues the prompt's text, as in a completion but not in most chats
    echo: Echo | None = None
    reply_format: ReplyFormat = ReplyFormat()
    images: list[PromptImage] = []
    variables: dict[str, Any] = {}  # those that a chat's template was given
    thinking_tokens: int | None = None  # the limit on the reply's reasoning


class ScoredToken(Struct, frozen=True):
    id: int
    offset: int  # in characters, from the start of the choice's text
    score: TokenLogprobs | None  # None for a prompt's tokens before `first_scored`


class Delta(Struct):
    """A choice's new output. Text lags its tokens while it could still be the start of a stop string."""

    index: int
    text: str
    token_ids: list[int]  # only generated tokens
    scored: list[ScoredToken]  # includes the tokens of an echoed prompt
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the choice

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.scored += later.scored
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string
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
        skip_special = params.skip_special_tokens or reply_format.constrained
        self._hidden_ids = tokenizer.control_ids if skip_special else frozenset()
        self._parser: ReplyParser | None = None
        self._marker_stand_ins: dict[int, str] = {}
        if reply_format.tool_format or reply_format.thinking or reply_format.may_think:
            # The parser sees a control token such as <think> as a stand-in: a lone surrogate, which no text contains.
            markers = reply_format.control_markers(tokenizer)
            chars = {marker: chr(0xD800 + i) for i, marker in enumerate(markers)}
            self._marker_stand_ins = {
                token: "" if text == PYTHON_TAG else chars[text] for text, token in markers.items()
            }
            self._restore = {ord(chars[text]): "" if markers[text] in self._hidden_ids else text for text in markers}
            self._parser = ReplyParser(reply_format, chars)
        self._stop_stand_ins, self._given_stops = _encode_stops(params.stop_strings, tokenizer, self._hidden_ids)
        self._stops = StopScanner(list(self._given_stops), keep_match=params.include_stop_str_in_output)
        self._detokenizer = Detokenizer(tokenizer, verbatim=reply_format.constrained)
        self._unsent_echo = prompt.echo
        self._offset = 0
        if prompt.continued:
            self._detokenizer.resume_after(prompt.ids)

    @property
    def finished_calls(self) -> int:
        return self._parser.finished_calls if self._parser else 0

    @property
    def _is_answering(self) -> bool:
        """Whether the reply is neither in its reasoning nor among its tool calls."""
        return not (self._parser and (self._parser.thinking or self._parser.calls or self._parser.calling))

    def advance(self, output: Output) -> Delta:
        """Decode the new tokens. If a stop string matches, the delta has a finish reason though `output` may not."""
        delta = self._advance(output)
        if self._stop_stand_ins:
            delta.text = delta.text.translate(dict.fromkeys(map(ord, self._stop_stand_ins.values())))
        self.finished = bool(delta.finish_reason)
        return delta

    def _advance(self, output: Output) -> Delta:
        delta = Delta(output.index, "", [], [], output.finish_reason)
        if echo := self._unsent_echo:
            self._unsent_echo = None
            delta.text, self._offset = echo.text, len(echo.text)
            if self._scored:
                scores = [*[None] * (len(self._prompt_ids) - len(output.prompt_scores)), *output.prompt_scores]
                delta.scored = [ScoredToken(*row) for row in zip(self._prompt_ids, echo.offsets, scores, strict=True)]

        ends_on_stop_token = output.finish_reason == "stop" and not self._params.include_stop_str_in_output
        for i, token in enumerate(output.tokens):
            self.generated_tokens += 1
            delta.token_ids.append(token)
            if self._scored:
                delta.scored.append(ScoredToken(token, self._offset, output.scores[i]))
            hidden = token in self._hidden_ids and token not in self._marker_stand_ins
            if ends_on_stop_token and i == len(output.tokens) - 1:
                continue
            if hidden:
                stand_in = self._stop_stand_ins.get(token) if self._is_answering else None
                if stand_in and self._add(delta, ParsedReply(text=stand_in)):
                    return delta
                continue
            text = self._marker_stand_ins[token] if token in self._marker_stand_ins else self._detokenizer.add(token)
            self._offset += len(text)
            parts = self._parser.add(text) if self._parser else ParsedReply(text=text)
            self.reasoning_tokens += bool(self._parser and self._parser.thinking)
            if self._add(delta, parts):
                return delta

        if delta.finish_reason:
            self._finish(delta)
        return delta

    def _add(self, delta: Delta, parts: ParsedReply) -> bool:
        """Append `parts` to `delta`, and return whether a stop string matched. Only the text is searched."""
        if self._marker_stand_ins:  # restore or drop the stand-ins that the parser did not consume
            reasoning, text = parts.reasoning.translate(self._restore), parts.text.translate(self._restore)
            parts = ParsedReply(reasoning, text, parts.calls)
        delta.reasoning += parts.reasoning
        delta.text += self._stops.add(parts.text, may_stop=self.generated_tokens > self._params.min_tokens)
        if self._stops.stopped:
            delta.finish_reason, delta.stop_string = "stop", self._given_stops[self._stops.match]
        elif parts.calls:
            delta.text += self._stops.finish()
            delta.add_calls(parts.calls)
        return self._stops.stopped

    def _finish(self, delta: Delta) -> None:
        if self._parser and self._add(delta, self._parser.finish()):
            return
        delta.text += self._stops.finish()
        if not (parser := self._parser) or self._is_answering:
            delta.text += self._detokenizer.finish()
        elif parser.calling:
            delta.finish_reason = "length"
        elif parser.calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"


def _encode_stops(
    stops: list[str], tokenizer: Tokenizer, hidden: frozenset[int]
) -> tuple[dict[int, str], dict[str, str]]:
    """Let stop strings match control tokens that are hidden from the text.

    The search sees each such token as a stand-in: a lone surrogate, which no decoded text contains. Returns the
    stand-ins by token, and each stop string under two keys: as given, and rewritten with the stand-ins.
    """
    spelled = tokenizer.control_tokens_in("\n".join(stops))
    spellings = sorted((text for text, token in spelled.items() if token in hidden), key=len, reverse=True)
    stand_ins = dict(zip(spellings, map(chr, range(0xD900, 0xE000)), strict=False))
    rewritten = [reduce(lambda text, pair: text.replace(*pair), stand_ins.items(), stop) for stop in stops]
    given = dict(zip(stops + rewritten, 2 * stops, strict=True))
    return {spelled[text]: char for text, char in stand_ins.items()}, given
