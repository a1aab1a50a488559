"""The limits and the tokenizing that embedding and classification models share."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ltserve.engine.batcher import Batcher
from ltserve.package.reader import Package
from ltserve.serving.generation.offload import Offload
from ltserve.serving.generation.params import TokenizeParams
from ltserve.serving.generation.prompts import check_ids, max_characters, too_long
from ltserve.spec.call import Array
from ltserve.spec.errors import InvalidRequest
from ltserve.text.sentences import MAX_COUNTED_TOKENS, SentenceTokenizer
from ltserve.text.tokenizer import MAX_TEXT_TOKENS

MAX_INPUTS = 2048  # as in OpenAI's API
TRUNCATION_ADVICE = "split it, or set `truncate_prompt_tokens` to -1"


class EncoderOutput(Struct, frozen=True):
    vectors: list[NDArray[np.float32]]  # each input's embedding or logits
    prompt_tokens: int


class EncoderService:
    def __init__(
        self, name: str, engine: Batcher, package: Package, offload: Offload, tokenizer: SentenceTokenizer
    ) -> None:
        self.name, self.engine, self._offload = name, engine, offload
        self.max_model_len, self._vocab_size = package.manifest.context_length, package.manifest.vocab_size
        self._tokenizer, self.piece = tokenizer, tokenizer.piece

    async def tokenize(self, params: TokenizeParams) -> list[int]:
        if (text := params.prompt) is None or params.messages is not None:
            raise InvalidRequest("This model takes a `prompt`, and no `messages`", param="prompt")
        self._check_characters(text, "prompt")
        special = params.add_special_tokens is not False
        encode = partial(self._tokenizer.encode, text, MAX_TEXT_TOKENS + 1, add_special_tokens=special)
        if len(ids := await self._offload.run(len(text), encode)) > MAX_TEXT_TOKENS:
            raise too_long(self.max_model_len, f"the prompt has over {MAX_TEXT_TOKENS}", "prompt")
        return ids

    async def _run(self, size: int, tokenize: Callable[[], list[Array]]) -> EncoderOutput:
        inputs = await self._offload.run(size, tokenize)
        results = await self.engine.call([[tokens] for tokens in inputs])
        vectors = [np.frombuffer(vector.data, np.float32) for (vector,) in results]
        self.engine.metrics.encoded(count := sum(tokens.shape[0] for tokens in inputs))
        return EncoderOutput(vectors, count)

    def _inputs(self, sources: Sequence[str | list[int]], truncate: int | None, *, special: bool = True) -> list[Array]:
        """Checks and tokenizes the texts or token ids of `input`."""
        check_count(len(sources), "input")
        length = self._truncation_length(truncate, self._tokenizer.num_special_tokens * special)
        inputs = []
        for index, source in enumerate(sources):
            if isinstance(source, str):
                self._check_characters(source, "input")
                ids = self._tokenizer.encode(source, length or MAX_COUNTED_TOKENS, add_special_tokens=special)
            else:
                check_ids(ids := source, self._vocab_size, "input")
            if not ids:
                raise InvalidRequest(f"Input {index} has no tokens", param="input")
            advice = TRUNCATION_ADVICE if isinstance(source, str) else "send fewer ids"
            inputs.append(checked_tokens(ids, length or self.max_model_len, f"input {index}", advice, "input"))
        return inputs

    def _truncation_length(self, given: int | None, special_tokens: int) -> int | None:
        length = self.max_model_len if given == -1 else given
        if length is not None and not special_tokens < length <= self.max_model_len:
            advice = f"use {special_tokens + 1} to {self.max_model_len}, or -1"
            raise InvalidRequest(f"`truncate_prompt_tokens` is {given}; {advice}", param="truncate_prompt_tokens")
        return length

    def _check_characters(self, text: str, param: str) -> None:
        if len(text) > (limit := max_characters(self.max_model_len)):
            raise too_long(self.max_model_len, f"a text has {len(text)} characters, over the limit of {limit}", param)


def check_count(count: int, param: str) -> None:
    if count > MAX_INPUTS:
        raise InvalidRequest(f"`{param}` has {count} texts; the limit is {MAX_INPUTS}", param=param)


def checked_tokens(ids: list[int], limit: int, subject: str, advice: str, param: str) -> Array:
    if len(ids) > limit:
        count = f"at least {MAX_COUNTED_TOKENS}" if len(ids) >= MAX_COUNTED_TOKENS else len(ids)
        raise too_long(limit, f"{subject} has {count}; {advice}", param)
    return Array("INT32", (len(ids),), np.array(ids, np.int32).tobytes())
