"""A validated request, from its submission to its last token."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from msgspec import Struct

from ltserve.engine.engine import Engine
from ltserve.engine.generation import Generation
from ltserve.serving import caller
from ltserve.serving.choice import Choice, Delta, Prompt
from ltserve.serving.params import GenerationParams
from ltserve.spec.request import Request
from ltserve.text.tokenizer import Tokenizer

INLINE_SCORED_TOKENS = 512  # writing out more on the event loop would stall the streams


class Usage(Struct, frozen=True):
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Completion:
    """Choice `i` answers prompt `i // n`. The engine holds nothing for it outside `start`."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        params: GenerationParams,
        prompts: list[Prompt],
        requests: list[Request],
    ) -> None:
        self.params = params
        self.scored = requests[0].logprobs is not None
        self.adapter = requests[0].adapter
        self._engine = engine
        self._prompts = prompts
        self._requests = requests
        self._choices = [
            Choice(tokenizer, prompt, params, scored=self.scored) for prompt in prompts for _ in range(params.n)
        ]
        self._cached_tokens = [0] * len(requests)
        self._caller = caller.current()
        self._caller.input_tokens = sum(len(prompt.ids) for prompt in prompts)

    @contextmanager
    def start(self) -> Iterator[AsyncIterator[Delta]]:
        """Submit, and give the choices' deltas as they come. Leaving aborts whatever has not finished."""
        with self._engine.submit(self._requests) as generation:
            yield self._deltas(generation, self.scored or self.params.return_token_ids)

    @contextmanager
    def start_joined(self) -> Iterator[AsyncIterator[list[Delta]]]:
        """The same, with every token, and with all that has come since the last read as one delta a choice."""

        async def joined() -> AsyncIterator[list[Delta]]:
            choices: dict[int, Delta] = {}
            async for delta in self._deltas(generation, True):
                choices.setdefault(delta.index, Delta(delta.index, "", [], [])).extend(delta)
                if not generation.has_more:
                    yield list(choices.values())
                    choices = {}

        with self._engine.submit(self._requests) as generation:
            yield joined()

    async def collect(self) -> list[Delta]:
        """Each choice, whole. It is the stream joined up, so the two cannot differ."""
        choices = [Delta(index, "", [], []) for index in range(len(self._choices))]
        with self._engine.submit(self._requests) as generation:
            async for delta in self._deltas(generation, True):
                choices[delta.index].extend(delta)
        return choices

    def prompt_ids(self, index: int) -> list[int]:
        return self._requests[index].prompt

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(prompt.ids) for prompt in self._prompts),
            # Later choices find what the first one computed, which saved the client nothing.
            cached_tokens=sum(self._cached_tokens[:: self.params.n]),
            completion_tokens=sum(choice.generated_tokens for choice in self._choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self._choices),
        )

    async def _deltas(self, generation: Generation, wants_tokens: bool) -> AsyncIterator[Delta]:
        async for output in generation:
            choice = self._choices[output.index]
            if not choice.generated_tokens:
                self._cached_tokens[output.index] = output.cached_tokens
            delta = choice.advance(output)
            self._caller.output_tokens += len(delta.token_ids)
            if delta.finish_reason and not output.finish_reason:
                generation.stop(output.index)
            if delta.text or delta.reasoning or delta.calls or delta.finish_reason or wants_tokens:
                yield delta
