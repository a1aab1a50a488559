"""Gets the log-probabilities of an expected answer. If they cannot be verified, it raises `Unsupported`."""

import bisect
import math
from typing import Annotated

from msgspec import Meta, Struct

from ltserve.clients.evaluation.cases import Case, Json
from ltserve.clients.evaluation.client import EvalClient, Unsupported

# Some servers refuse a `max_tokens` of 0 or take it for no limit, and take a `logprobs` of 0 for none.
_ECHO = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
_NO_ECHO = "the server does not give a prompt's log-probabilities for `echo`"
_NO_BOUNDARY = "the answer's tokens do not begin where the prompt's end"


class _Tokens(Struct):
    tokens: Annotated[list[int], Meta(min_length=1)]


class _Logprobs(Struct):
    token_logprobs: list[float | None] = []
    tokens: list[str] = []
    text_offset: list[int] = []


class _ScoredChoice(Struct):
    text: str = ""
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int


class _ScoredBody(Struct):
    choices: Annotated[list[_ScoredChoice], Meta(min_length=1)]
    usage: _Usage | None = None


class LossScorer:
    def __init__(self, client: EvalClient) -> None:
        self._client = client
        self._end_marker: int | None = None
        self._takes_start = True  # whether the server accepts `logprob_start_len`, which lets it use its prefix cache
        self._refusals: dict[bool, str] = {}  # why scoring is unsupported, keyed by `is_chat`

    async def probe(self, *, chat: bool) -> None:
        """Finds out once what the server can do, so that one that cannot score is not asked for every case."""
        try:
            if chat:
                self._end_marker = await self._find_end_marker()
            else:
                await self._pair("One", " two")
        except Unsupported as error:
            self._refusals[chat] = str(error)

    async def logprobs(self, case: Case) -> list[float]:
        if refusal := self._refusals.get(case.is_chat):
            raise Unsupported(refusal)
        if case.has_images:
            raise Unsupported("a loss is scored on token ids, which leave out the images")
        return await (self._chat(case) if case.is_chat else self._pair(case.question, case.expected.text))

    async def _find_end_marker(self) -> int:
        """Finds the end-of-turn token, which no route reports, by forcing each token after an answer in turn."""
        question = {"role": "user", "content": "Hi"}
        prompt = await self._tokenize({"messages": [question]}, prompting=True)
        try:
            await self._echo(prompt, len(prompt) - 1)
        except Unsupported:
            self._takes_start = False
            await self._echo(prompt, 1)
        whole = await self._tokenize({"messages": [question, {"role": "assistant", "content": "A"}]}, prompting=False)
        for position, token in enumerate(whole[len(prompt) :]):
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logit_bias": {str(token): 100}}
            if (await self._client.post("/v1/completions", body, _ScoredBody)).choices[0].finish_reason == "stop":
                if position == 0:  # that is the answer's own token
                    raise Unsupported("the server ignores `logit_bias`, by which an answer's end marker is found")
                return token
        raise Unsupported("the chat template closes an answer with no token that ends a reply")

    async def _chat(self, case: Case) -> list[float]:
        asked = {key: value for key, value in case.request.items() if key != "parallel_tool_calls"}
        prompt = await self._tokenize(asked, prompting=True)
        whole = await self._tokenize(asked | {"messages": [*asked["messages"], case.message]}, prompting=False)
        if whole[: len(prompt)] != prompt:
            raise Unsupported(_NO_BOUNDARY)
        if self._end_marker is None or self._end_marker not in whole[len(prompt) :]:
            raise Unsupported("the chat template closes this answer with another end marker")
        return await self._echo(whole[: whole.index(self._end_marker, len(prompt)) + 1], len(prompt))

    async def _tokenize(self, chat: Json, *, prompting: bool) -> list[int]:
        return (await self._client.post("/tokenize", chat | {"add_generation_prompt": prompting}, _Tokens)).tokens

    async def _echo(self, ids: list[int], start: int) -> list[float]:
        body = _ECHO | {"prompt": ids} | ({"logprob_start_len": start} if self._takes_start else {})
        reply = await self._client.post("/v1/completions", body, _ScoredBody)
        scores = (reply.choices[0].logprobs or _Logprobs()).token_logprobs
        if len(scores) - len(ids) not in (0, 1) or scores[0] is not None:
            raise Unsupported(_NO_ECHO)
        if reply.usage and reply.usage.prompt_tokens != len(ids):
            raise Unsupported("the server adds tokens to a prompt of token ids")
        return _checked(scores[start : len(ids)])

    async def _pair(self, prompt: str, completion: str) -> list[float]:
        text = prompt + completion
        choice = (await self._client.post("/v1/completions", _ECHO | {"prompt": text}, _ScoredBody)).choices[0]
        scored = choice.logprobs or _Logprobs()
        tokens, offsets = scored.tokens, scored.text_offset
        if not (choice.text.startswith(text) and len(tokens) == len(offsets) == len(scored.token_logprobs) > 1):
            raise Unsupported(_NO_ECHO)
        start, end = bisect.bisect_left(offsets, len(prompt)), bisect.bisect_left(offsets, len(text))
        if start == end or offsets[start] != len(prompt):
            raise Unsupported(_NO_BOUNDARY)
        for token, offset in zip(tokens[start:end], offsets[start:end], strict=True):
            # Some servers count the BOS token's text. A partial character is shown as a label, not as text.
            if token.isascii() and not token.startswith(("bytes:", "token_id:")) and not text.startswith(token, offset):
                raise Unsupported("the server's `text_offset` does not match the text")
        return _checked(scored.token_logprobs[start:end])


def _checked(scores: list[float | None]) -> list[float]:
    known = [score for score in scores if score is not None and math.isfinite(score)]
    if len(known) < len(scores):
        raise Unsupported("the server left out the log-probability of a token")
    return known
