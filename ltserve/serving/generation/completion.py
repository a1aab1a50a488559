"""A validated request, from its submission to its last token."""

import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.engine.generation import Generation
from ltserve.engine.lookup import Prediction
from ltserve.monitoring import request_context
from ltserve.monitoring.metrics import Timeline
from ltserve.serving.generation.choice import Choice, Delta, Prompt
from ltserve.serving.generation.params import GenerationParams
from ltserve.serving.generation.validation.replies import ReplyCheck
from ltserve.serving.generation.validation.validator import InvalidOutput
from ltserve.spec.errors import GenerationFailed, LtserveError, Overloaded, TimedOut, Unavailable
from ltserve.spec.request import Output, Request, TokenLogprobs
from ltserve.text.tokenizer import Tokenizer

INLINE_SCORED_TOKENS = 512  # serializing more log-probabilities on the event loop would stall the streams


class Usage(Struct, frozen=True):
    """A request's token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    # These two come from comparing the reply with its prediction, so they do not depend on what was drafted.
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Completion:
    """A request's choices; choice `i` answers prompt `i // n`. They are in the engine only while being read."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        params: GenerationParams,
        prompts: list[Prompt],
        requests: list[Request],
        checks: list[ReplyCheck],
        labels: tuple[str, str],
        on_failure: Callable[[], None],
    ) -> None:
        """`checks` has one for each choice, or is empty if no schema applies."""
        self.params, self.prompts = params, prompts
        self.scored = requests[0].logprobs is not None
        self._shares_scores = params.n > 1 and requests[0].prompt_logprobs is not None
        self.adapter = requests[0].adapter
        self._engine, self._labels, self._on_failure = engine, labels, on_failure
        self._first_output: float | None = None
        self._outcome = "abort"
        self._requests, self._checks = requests, checks
        self._choices = [
            Choice(tokenizer, prompt, params, scored=self.scored) for prompt in prompts for _ in range(params.n)
        ]
        self._cached_tokens = [0] * len(requests)
        self._predictions = [Prediction(each.prompt, each.prediction) for each in requests if each.prediction]
        self._caller = request_context.current()
        self._caller.input_tokens = self._prompt_tokens = sum(len(prompt.ids) for prompt in prompts)

    @contextmanager
    def start(self) -> Iterator[AsyncIterator[Delta]]:
        """Submit the request and stream the choices' deltas. Leaving the block aborts whatever has not finished."""
        with self._submit() as generation:
            yield self._deltas(generation, self.scored or self.params.return_token_ids)

    @contextmanager
    def start_merged(self) -> Iterator[AsyncIterator[list[Delta]]]:
        """Like `start`, but report every token, and merge all output since the last read into one delta per choice."""

        async def merged() -> AsyncIterator[list[Delta]]:
            choices: dict[int, Delta] = {}
            async for delta in self._deltas(generation, True):
                choices.setdefault(delta.index, Delta(delta.index, "", [], [])).extend(delta)
                if not generation.has_more:
                    yield list(choices.values())
                    choices = {}

        with self._submit() as generation:
            yield merged()

    async def collect(self) -> list[Delta]:
        """Run to the end and return each whole choice. It merges the stream's deltas, so the two cannot differ."""
        choices = [Delta(index, "", [], []) for index in range(len(self._choices))]
        with self._submit() as generation:
            async for delta in self._deltas(generation, True):
                choices[delta.index].extend(delta)
        return choices

    def prompt_ids(self, index: int) -> list[int]:
        return self._requests[index].prompt

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            # Count only a prompt's first choice: the others hit the cache that it has just filled.
            cached_tokens=sum(self._cached_tokens[:: self.params.n]),
            completion_tokens=sum(choice.generated_tokens for choice in self._choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self._choices),
            accepted_prediction_tokens=sum(prediction.accepted for prediction in self._predictions),
            rejected_prediction_tokens=sum(prediction.rejected for prediction in self._predictions),
        )

    @contextmanager
    def _submit(self) -> Iterator[Generation]:
        started, timelines = time.monotonic(), []
        try:
            with self._engine.submit(self._requests) as generation:
                timelines = generation.timelines
                yield generation
        except (Overloaded, Unavailable) as error:
            self._outcome = "overloaded" if isinstance(error, Overloaded) else "error"
            raise
        finally:
            if timelines:
                self._explain(timelines)
            first = self._first_output
            latencies = (first - started, time.monotonic() - started) if first and not self._caller.file else None
            tokens = (self._caller.input_tokens, self._caller.output_tokens) if first else (0, 0)
            self._engine.metrics.versions.record(self._labels, self._outcome, tokens, latencies)

    def _explain(self, timelines: list[Timeline]) -> None:
        """Gives the request log the times of the choice that ended last, which the client waited for."""
        last = max(timelines, key=lambda timeline: timeline.last_output or math.inf)
        self._caller.breakdown = {f"{stage}_seconds": round(seconds, 4) for stage, seconds in last.seconds().items()}
        self._caller.breakdown["cached_tokens"] = self.usage().cached_tokens
        self._caller.breakdown["preemptions"] = sum(timeline.preemptions for timeline in timelines)

    async def _deltas(self, generation: Generation, wants_tokens: bool) -> AsyncIterator[Delta]:
        unfinished = len(self._choices)
        try:
            async for output in self._with_prompt_scores(generation) if self._shares_scores else generation:
                if (choice := self._choices[output.index]).finished:
                    continue
                if not choice.generated_tokens:
                    self._cached_tokens[output.index] = output.cached_tokens
                    self._first_output = self._first_output or time.monotonic()
                delta = choice.advance(output)
                if self._predictions:
                    self._predictions[output.index].advance(delta.token_ids)
                self._caller.output_tokens += len(delta.token_ids)
                if delta.finish_reason and not output.finish_reason:
                    generation.stop(output.index)
                if self._checks:
                    await self._checks[output.index].add(delta, choice.finished_calls)
                if not (unfinished := unfinished - bool(delta.finish_reason)):
                    self._outcome = "ok"
                if delta.text or delta.reasoning or delta.calls or delta.finish_reason or wants_tokens:
                    yield delta
        except LtserveError as error:  # a stream sends it as an event, so it never reaches `_submit`
            self._outcome = "timeout" if isinstance(error, TimedOut) else "error"
            if isinstance(error, GenerationFailed) and not isinstance(error, InvalidOutput):
                self._on_failure()
            raise

    async def _with_prompt_scores(self, generation: Generation) -> AsyncIterator[Output]:
        """Share the prompt log-probabilities, which only a prompt's first choice computes, with its other choices."""
        scores: dict[int, list[TokenLogprobs]] = {}
        waiting: dict[int, list[Output]] = defaultdict(list)
        async for output in generation:
            prompt, choice = divmod(output.index, self.params.n)
            waiting[prompt].append(output)
            if not choice:
                scores.setdefault(prompt, output.prompt_scores)
            if prompt in scores:
                for ready in waiting.pop(prompt):
                    yield replace(ready, prompt_scores=scores[prompt])
