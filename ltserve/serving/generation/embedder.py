"""Validates and tokenizes embedding requests, and runs them on an embedding model."""

from functools import partial

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ltserve.engine.batcher import Batcher
from ltserve.package.reader import Package
from ltserve.serving.generation.offload import Offload, size_of
from ltserve.serving.generation.params import EmbeddingParams, TokenizeParams
from ltserve.serving.generation.prompts import check_ids, max_characters, split, too_long
from ltserve.spec.call import Array
from ltserve.spec.errors import InvalidRequest
from ltserve.text.sentences import SentenceTokenizer
from ltserve.text.tokenizer import MAX_TEXT_TOKENS

MAX_INPUTS = 2048  # as in OpenAI's API
_MAX_COUNTED_TOKENS = 1 << 16  # tokenizing stops here, which is beyond any embedding model's limit


class Embeddings(Struct, frozen=True):
    vectors: list[NDArray[np.float32]]
    prompt_tokens: int


class Embedder:
    kind = "embedding"

    def __init__(self, name: str, engine: Batcher, package: Package, offload: Offload) -> None:
        self.name, self.engine, self._offload = name, engine, offload
        self.max_model_len, self._vocab_size = package.manifest.context_length, package.manifest.vocab_size
        self._tokenizer = SentenceTokenizer(package.text_files(), self._vocab_size)
        self.dimensions = package.native().width * len(self._tokenizer.settings.pooling)
        self.piece = self._tokenizer.piece

    async def embed(self, params: EmbeddingParams) -> Embeddings:
        if params.dimensions not in (None, self.dimensions):
            message = f"`dimensions` is {params.dimensions}, but this model's embeddings have {self.dimensions}"
            raise InvalidRequest(message, param="dimensions")
        if len(sources := split(params.input, "input")) > MAX_INPUTS:
            raise InvalidRequest(f"`input` has {len(sources)} texts; the limit is {MAX_INPUTS}", param="input")
        length, size = self._truncation_length(params.truncate_prompt_tokens), size_of(params)
        texts = await self._offload.run(size, lambda: [self._tokens(*each, length) for each in enumerate(sources)])
        results = await self.engine.call([[tokens] for tokens in texts])
        vectors = [np.frombuffer(vector.data, np.float32) for (vector,) in results]
        return Embeddings(vectors, sum(tokens.shape[0] for tokens in texts))

    async def tokenize(self, params: TokenizeParams) -> list[int]:
        if (text := params.prompt) is None or params.messages is not None:
            raise InvalidRequest("An embedding model takes a `prompt`, and no `messages`", param="prompt")
        self._check_characters(text, "prompt")
        special = params.add_special_tokens is not False
        encode = partial(self._tokenizer.encode, text, MAX_TEXT_TOKENS + 1, add_special_tokens=special)
        if len(ids := await self._offload.run(len(text), encode)) > MAX_TEXT_TOKENS:
            raise too_long(self.max_model_len, f"the prompt has over {MAX_TEXT_TOKENS}", "prompt")
        return ids

    def _truncation_length(self, given: int | None) -> int | None:
        length = self.max_model_len if given == -1 else given
        if length is not None and not self._tokenizer.num_special_tokens < length <= self.max_model_len:
            advice = f"use {self._tokenizer.num_special_tokens + 1} to {self.max_model_len}, or -1"
            raise InvalidRequest(f"`truncate_prompt_tokens` is {given}; {advice}", param="truncate_prompt_tokens")
        return length

    def _tokens(self, index: int, source: str | list[int], truncate_to: int | None) -> Array:
        if isinstance(source, str):
            self._check_characters(source, "input")
            ids = self._tokenizer.encode(source, truncate_to or _MAX_COUNTED_TOKENS)
        else:
            check_ids(ids := source, self._vocab_size, "input")
        if not ids:
            raise InvalidRequest(f"Input {index} has no tokens", param="input")
        if len(ids) > (limit := truncate_to or self.max_model_len):
            count = f"at least {len(ids)}" if len(ids) == _MAX_COUNTED_TOKENS else len(ids)
            advice = "split it, or set `truncate_prompt_tokens` to -1" if isinstance(source, str) else "send fewer ids"
            raise too_long(limit, f"input {index} has {count}; {advice}", "input")
        return Array("INT32", (len(ids),), np.array(ids, np.int32).tobytes())

    def _check_characters(self, text: str, param: str) -> None:
        if len(text) > (limit := max_characters(self.max_model_len)):
            raise too_long(self.max_model_len, f"a text has {len(text)} characters, over the limit of {limit}", param)
