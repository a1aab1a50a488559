"""Prepares requests for a language model's engine: validation, limits, defaults, chat templates and tokenization."""

import asyncio
import secrets
from collections.abc import Callable, Collection
from functools import partial
from itertools import accumulate
from typing import TypeVar

from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.monitoring import request_context
from ltserve.package.adapter import AdapterFiles
from ltserve.serving.adapters.catalog import BASE, AdapterCatalog, Selection
from ltserve.serving.adapters.history import Version
from ltserve.serving.generation import chats, constraints
from ltserve.serving.generation.choice import Echo, Prompt
from ltserve.serving.generation.completion import Completion
from ltserve.serving.generation.grammars.compiler import GrammarCompiler
from ltserve.serving.generation.images import ImageLoader
from ltserve.serving.generation.offload import Offload, size_of
from ltserve.serving.generation.params import (
    ChatParams,
    CompletionParams,
    DetokenizeParams,
    GenerationParams,
    Params,
    TokenizeParams,
    Tools,
)
from ltserve.serving.generation.prompts import check_ids, max_characters, split, too_long
from ltserve.serving.generation.thinking_budget import BudgetGuide, ThinkingBudget
from ltserve.serving.generation.validation.replies import ReplyCheck, ReplySchemas
from ltserve.serving.generation.validation.validator import SchemaValidator
from ltserve.serving.storage.records import AdapterRecord
from ltserve.spec.errors import InvalidRequest, LtserveError
from ltserve.spec.images import ImageFile, PromptImage
from ltserve.spec.request import Adapter, Guide, Request, Sampling
from ltserve.spec.training import JOB_PREFIX
from ltserve.text.detokenizer import Detokenizer
from ltserve.text.grammars import CallConstraint, OutputFormat
from ltserve.text.images import NO_TOWER
from ltserve.text.messages import Message, declarations, images_in
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.text.reply_parser import ReplyFormat
from ltserve.text.template import ChatTemplate
from ltserve.text.tokenizer import MAX_TEXT_TOKENS, TooManyTokens

T = TypeVar("T")

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow the logits
MAX_PROMPT_SCORES = 1 << 21  # a reply's log-probabilities take a few hundred bytes each while it is built

_SAMPLING_FIELDS = [name for name in Sampling.__struct_fields__ if name in GenerationParams.__struct_fields__]


class LanguageService:
    """Serves one language model. The engine trusts its input, so requests are fully validated here first."""

    kind = "language"

    def __init__(
        self,
        name: str,
        engine: Engine,
        offload: Offload,
        adapters: AdapterCatalog | None,
        template: TemplateChoice,
        loader: ImageLoader,
    ) -> None:
        """Only a server's first language model has `adapters`."""
        self.name, self.engine, self._adapters, self.max_model_len = name, engine, adapters, engine.max_model_len
        self.text = text = TextModel(engine.files, engine.vocab_size, template)
        self.tokenizer, self._defaults = text.tokenizer, text.defaults
        self.piece = text.tokenizer.piece
        self._grammars = GrammarCompiler(text.tokenizer, engine.vocab_size, text.defaults.eos_ids)
        self._validator, self._loader = SchemaValidator(), loader
        self._tower_checked: set[str] = set()  # the digests of the adapters that leave the vision tower as it is
        self._offload, self._max_characters = offload, max_characters(engine.max_model_len)

    def fingerprint(self, adapter: Adapter | AdapterRecord | Version | None) -> str:
        return fingerprint(self.engine.digest, adapter)

    async def complete(self, params: CompletionParams) -> Completion:
        if params.max_tokens == 0 and not params.echo:
            raise InvalidRequest("`max_tokens` is 0, which needs `echo`; use 1 or more", param="max_tokens")
        sources = split(params.prompt, "prompt")
        self._check_count(len(sources), params.n)
        selection = await self._select_adapter(params.model, params.user)

        def prepare() -> tuple[OutputFormat | None, list[Prompt]]:
            reply_format = ReplyFormat(constrained=(format := constraints.format_of(params)) is not None)
            return format, [self._completion_prompt(source, params, reply_format) for source in sources]

        format, prompts = await self._run(params, prepare)
        scored_tokens = sum(len(prompt.ids) for prompt in prompts) * params.n if params.echo else 0
        if params.logprobs is not None and (count := scored_tokens * (1 + params.logprobs)) > MAX_PROMPT_SCORES:
            raise InvalidRequest(
                f"`echo` and `logprobs` ask for {count} log-probabilities of prompts; "
                f"the limit is {MAX_PROMPT_SCORES}, so send fewer prompts at a time",
                param="logprobs",
            )
        return await self._completion(params, selection, prompts, params.max_tokens, params.logprobs, format, None)

    async def chat(self, params: ChatParams) -> Completion:
        if params.top_logprobs and not params.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", param="top_logprobs")
        self._check_count(1, params.n)
        selection = await self._select_adapter(params.model, params.user)
        images = await self._load_images(params.messages, selection)

        def prepare() -> tuple[Prompt, OutputFormat | None, CallConstraint | None]:
            format, calls = constraints.format_of(params), constraints.tool_constraint_of(params)
            template, text = self._render(selection, params.messages, params, params.prompt_tools)
            ids, placed = self._encode_chat(text, images, params.add_special_tokens)
            prefill = params.messages[-1].for_template()["content"] if params.continue_final_message else ""
            reply_format = constraints.reply_format_of(template, text, format, calls, prefill)
            prompt = Prompt(
                ids,
                continued=bool(prefill),
                reply_format=reply_format,
                images=placed,
                variables=chats.template_variables(template, params),
                thinking_tokens=chats.thinking_budget(template, params),
            )
            return prompt, format, calls

        prompt, format, calls = await self._run(params, prepare)
        self._check_length(prompt.ids, params, "messages")
        max_tokens = params.max_completion_tokens or params.max_tokens
        logprobs = params.top_logprobs if params.logprobs else None
        return await self._completion(params, selection, [prompt], max_tokens, logprobs, format, calls)

    async def tokenize(self, params: TokenizeParams) -> list[int]:
        selection, limit = await self._select_adapter(params.model, None), max(MAX_TEXT_TOKENS, self.max_model_len)

        images = await self._load_images(params.messages or [], selection)

        def encode() -> list[int]:
            if params.prompt is not None and params.messages is None:
                return self._encode(params.prompt, params.add_special_tokens is not False, "prompt", limit)
            if params.prompt is None and params.messages is not None:
                declarations(params.tools)
                text = self._render(selection, params.messages, params, params.tools)[1]
                return self._encode_chat(text, images, bool(params.add_special_tokens), limit)[0]
            raise InvalidRequest("Give exactly one of `prompt` and `messages`", param="prompt")

        return await self._run(params, encode)

    async def detokenize(self, params: DetokenizeParams) -> str:
        def decode() -> str:
            self._check_ids(params.tokens, "tokens")
            detokenizer = Detokenizer(self.tokenizer)
            return detokenizer.extend(params.tokens) + detokenizer.finish()

        return await self._run(params, decode)

    async def _select_adapter(self, model: str | None, user: str | None) -> Selection:
        """Pick the adapter version. This precedes rendering, since each version has its own chat template."""
        return await self._adapters.choose(model, user) if self._adapters else BASE

    async def _load_images(self, messages: list[Message], selection: Selection) -> list[ImageFile]:
        if not (urls := images_in(messages)):
            return []
        if not self.engine.images:
            raise InvalidRequest(NO_TOWER, param="messages")
        if selection.adapter and selection.adapter.digest not in self._tower_checked:
            await asyncio.to_thread(_check_leaves_tower, selection.adapter)
            self._tower_checked.add(selection.adapter.digest)
        return await self._loader.load(urls)

    def _encode_chat(
        self, text: str, images: list[ImageFile], add_special_tokens: bool, limit: int | None = None
    ) -> tuple[list[int], list[PromptImage]]:
        def tokenize(prompt: str) -> list[int]:
            return self._encode(prompt, add_special_tokens, "messages", limit)

        if not images:
            return tokenize(text), []
        assert self.text.images
        return self.text.images.encode(text, images, tokenize)

    async def _run(self, params: Params, work: Callable[[], T]) -> T:
        return await self._offload.run(size_of(params), work)

    def _completion_prompt(
        self, source: str | list[int], params: CompletionParams, reply_format: ReplyFormat
    ) -> Prompt:
        if isinstance(source, str):
            ids = self._encode(source, params.add_special_tokens, "prompt")
        else:
            self._check_ids(source, "prompt")
            ids = source
        self._check_length(ids, params, "prompt")
        echo = self._echo(source, params) if params.echo else None
        return Prompt(ids, continued=True, echo=echo, reply_format=reply_format)

    def _echo(self, source: str | list[int], params: CompletionParams) -> Echo:
        first = max(1, params.logprob_start_len)
        if isinstance(source, str):  # echo it as sent, since decoding would show BOS and normalized characters
            return Echo(source, self.tokenizer.offsets(source, add_special_tokens=params.add_special_tokens), first)
        pieces = list(map(Detokenizer(self.tokenizer).add, source))
        return Echo("".join(pieces), list(accumulate(map(len, pieces[:-1]), initial=0)), first)

    def _render(
        self, selection: Selection, messages: list[Message], params: ChatParams | TokenizeParams, tools: Tools
    ) -> tuple[ChatTemplate, str]:
        if not (template := self.text.template(selection.templates)):
            raise InvalidRequest(
                "This model has no chat template; send a plain prompt, or start the server with --chat-template",
                param="messages",
            )
        return template, chats.render(template, messages, params, tools)

    def _encode(self, text: str, add_special_tokens: bool, param: str, limit: int | None = None) -> list[int]:
        if len(text) > self._max_characters:
            raise self._too_long(f"{len(text)} characters, over the {self._max_characters} that are tokenized", param)
        limit = limit or 2 * self.max_model_len  # so that the error for a slightly long prompt can give its length
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)
        except TooManyTokens:
            raise self._too_long(f"over {limit} tokens", param) from None

    def _predicted(self, text: str) -> list[int]:
        try:
            return self._encode(text, False, "prediction")
        except InvalidRequest:
            message = f"`prediction` is over twice the context of {self.max_model_len} tokens; shorten it"
            raise InvalidRequest(message, param="prediction") from None

    async def _completion(
        self,
        params: GenerationParams,
        selection: Selection,
        prompts: list[Prompt],
        max_tokens: int | None,
        logprobs: int | None,
        format: OutputFormat | None,
        calls: CallConstraint | None,
    ) -> Completion:
        if max_tokens is None:
            max_tokens = max(params.min_tokens, self._defaults.max_tokens or self.engine.max_model_len)
        if params.min_tokens > max_tokens:
            message = f"`min_tokens` is {params.min_tokens}, more than `max_tokens`, {max_tokens}"
            raise InvalidRequest(message, param="min_tokens")
        if logprobs is not None:
            logprobs = min(logprobs, self.engine.vocab_size)
        sampling, stop_ids = self._sampling(params), self._stop_ids(params)
        prediction = (
            await self._run(params, partial(self._predicted, params.prediction.text)) if params.prediction else []
        )
        reply_format, thinking_tokens = prompts[0].reply_format, prompts[0].thinking_tokens  # the same for all
        guides: list[Guide] = []
        checks: list[ReplyCheck] = []
        if format or calls:
            constraints.check_stops(params, format, self.tokenizer.control_ids)
            guides = await self._grammars.guides(format, calls, reply_format, len(prompts) * params.n)
            checks = await self._checks(params, prompts, format, calls)
        if thinking_tokens is not None and (reply_format.thinking or reply_format.may_think):
            # The first budget of 0 may scan the vocabulary.
            budget = await asyncio.to_thread(
                ThinkingBudget, thinking_tokens, self.tokenizer, self.engine.vocab_size, reply_format
            )
            guides = [BudgetGuide(budget, guides[i] if guides else None) for i in range(params.n)]
        model, adapter, _ = selection
        caller, requests = request_context.current(), []
        caller.version = model.version if model else None
        for prompt in prompts:
            seed = secrets.randbits(63) if params.seed is None else params.seed
            requests += [
                Request(
                    prompt=prompt.ids,
                    max_tokens=min(max_tokens, self.engine.max_model_len - len(prompt.ids)),
                    sampling=replace(sampling, seed=seed, choice=choice),
                    stop_ids=stop_ids,
                    min_tokens=params.min_tokens,
                    logprobs=logprobs,
                    prompt_logprobs=logprobs if prompt.echo and not choice else None,  # the choices share them
                    first_scored=prompt.echo.first_scored if prompt.echo else 1,
                    adapter=adapter,
                    guide=guides.pop() if guides else None,
                    client=f"{caller.address} {params.user:.256}",
                    background=caller.file is not None,
                    prediction=prediction,
                    images=prompt.images,
                    adapter_slots=-(-model.rank // self.engine.capacity.max_lora_rank) if model else 0,
                )
                for choice in range(params.n)
            ]
        labels, on_failure = self._metric_labels(model), partial(self._recheck_adapter, adapter)
        return Completion(self.engine, self.tokenizer, params, prompts, requests, checks, labels, on_failure)

    async def _checks(
        self, params: GenerationParams, prompts: list[Prompt], format: OutputFormat | None, calls: CallConstraint | None
    ) -> list[ReplyCheck]:
        """Refuse a schema that cannot be validated now, and not once its reply has been generated."""
        schemas = await self._run(params, partial(ReplySchemas.of, format, calls))
        if not (schemas.answer or schemas.functions):
            return []
        if format and schemas.answer:
            await self._validator.check_schemas([schemas.answer], format.param)
        await self._validator.check_schemas(list(schemas.functions.values()), "tools")
        return [ReplyCheck(self._validator, schemas, prompt) for prompt in prompts for _ in range(params.n)]

    def _recheck_adapter(self, adapter: Adapter | None) -> None:
        if self._adapters and adapter:
            self._adapters.integrity.mark_suspect(adapter)

    def _metric_labels(self, model: AdapterRecord | None) -> tuple[str, str]:
        """Return the name and version labels for metrics. All jobs' models share one, to bound the cardinality."""
        if model is None:
            return self.name, "base"
        return (JOB_PREFIX, "") if model.job else (model.id, str(model.version or model.digest[:12]))

    def _sampling(self, params: GenerationParams) -> Sampling:
        self._check_ids(params.logit_bias, "logit_bias")
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(params, name)) is not None}
        sampling = replace(self._defaults.sampling, **given)
        greedy = sampling.temperature < GREEDY_BELOW or sampling.top_p == 0
        return replace(
            sampling,
            temperature=0.0 if greedy else sampling.temperature,
            top_p=sampling.top_p or 1.0,
            top_k=sampling.top_k if 0 < sampling.top_k < self.engine.vocab_size else 0,
        )

    def _stop_ids(self, params: GenerationParams) -> frozenset[int]:
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._defaults.eos_ids)
        if params.min_tokens and len(stop_ids) == self.engine.vocab_size:
            raise InvalidRequest("Every token is a stop token, so `min_tokens` cannot be met", param="stop_token_ids")
        return stop_ids

    def _check_count(self, prompts: int, n: int) -> None:
        if prompts * n > self.engine.max_waiting:
            raise InvalidRequest(
                f"{prompts} prompts with `n` {n} make {prompts * n} choices; "
                f"this server takes at most {self.engine.max_waiting} in one request",
                param="n" if n > 1 else "prompt",
            )

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        check_ids(ids, self.engine.vocab_size, param)

    def _check_length(self, ids: list[int], params: GenerationParams, param: str) -> None:
        if not ids:
            raise InvalidRequest("The prompt is empty; it needs at least one token", param=param)
        needed = max(1, params.min_tokens)
        if len(ids) + needed > self.engine.max_model_len:
            raise self._too_long(f"{len(ids)} tokens, and the answer needs at least {needed} more", param)

    def _too_long(self, size: str, param: str) -> InvalidRequest:
        return too_long(self.engine.max_model_len, f"the prompt has {size}", param)


def _check_leaves_tower(adapter: Adapter) -> None:
    try:
        AdapterFiles.of(adapter).check_leaves_tower()
    except LtserveError as error:
        raise InvalidRequest(f"This request has images, and {error}", param="model") from None


def fingerprint(package_digest: str, adapter: Adapter | AdapterRecord | Version | None = None) -> str:
    """Return the `system_fingerprint`, which identifies the contents of the package and of the adapter."""
    return f"fp_{package_digest[:12]}" + (f"_{adapter.digest[:12]}" if adapter and adapter.digest else "")
