"""GRPO: the engine samples with the adapter in training, and replies that beat their group's mean grow likelier."""

import asyncio
import hashlib
import statistics
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

from msgspec.structs import replace

from ltserve.data.dataset import Dataset, Example
from ltserve.engine.engine import Engine
from ltserve.finetuning import recipes
from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.engines import EngineGroup
from ltserve.finetuning.plan import JobPlan
from ltserve.finetuning.progress import Step, Validation
from ltserve.spec.errors import GenerationFailed
from ltserve.spec.request import Adapter, Request, Sampling
from ltserve.spec.training import ForwardBackward, OptimizerStep, TrainResult
from ltserve.text.examples import LabelledSequence
from ltserve.text.model import TextModel
from ltserve.text.scorer import Scorer

MAX_QUEUED = 256  # requests in the engine's queue


@dataclass
class _Rollout:
    example: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reward: float = 0


class GrpoDriver(JobDriver):
    def __init__(self, engines: Sequence[Engine], plan: JobPlan, folder: Path, text: TextModel, reward: Scorer) -> None:
        trainers = [engine.trainers for engine in engines]
        super().__init__(EngineGroup(trainers) if len(trainers) > 1 else trainers[0], plan, folder)
        assert plan.recipe.rewards
        self._samplers, self._text, self._reward, self._settings = engines, text, reward, plan.recipe.rewards
        self._midway = False

    async def _step(self) -> Step:
        plan, number, began, settings = self.plan, self.progress.step + 1, time.monotonic(), self._settings
        chosen = await asyncio.to_thread(plan.chosen, number)
        rate = recipes.learning_rate(plan.recipe, number, plan.steps)
        seeds = {
            i: int.from_bytes(hashlib.sha256(b"%d %d %d" % (plan.recipe.seed, number, i)).digest()[:7]) for i in chosen
        }
        draws = [(i, Sampling(seed=seeds[i], choice=choice)) for i in chosen for choice in range(settings.samples)]
        replies = await self._sample(plan.data.training, draws)
        groups = [replies[first : first + settings.samples] for first in range(0, len(replies), settings.samples)]
        labels, results = sum(len(reply.tokens) for reply in replies), list[TrainResult]()
        updates = min(settings.updates, len(groups))  # an epoch's last step may have fewer prompts
        try:
            for index in range(updates):
                examples = [example for group in groups[index::updates] for example in self._examples(group)]
                update = OptimizerStep((number - 1) * settings.updates + index + 1, rate)
                results.append(await self._update(examples, updates / labels, update) or TrainResult())
                self._midway = True
        finally:
            self._midway = False
        loss, norm = sum(result.loss for result in results) / labels, max(result.gradient_norm for result in results)
        reward, seconds = statistics.fmean(reply.reward for reply in replies), time.monotonic() - began
        return Step(number, loss, reward, rate, norm, labels, seconds, ratio_error=results[0].ratio_error)

    def _check_stop(self) -> None:
        """Does not stop between the updates of one step, where there is no state to resume from."""
        if not self._midway:
            super()._check_stop()

    async def _validate(self) -> Validation:
        data = self.plan.data.validation
        assert data
        replies = await self._sample(data, [(i, Sampling(temperature=0)) for i in range(len(data.examples))])
        reward = statistics.fmean(reply.reward for reply in replies)
        return Validation(self.progress.step, -reward, reward)

    async def _check_forward(self) -> None:
        await self._sample(self.plan.data.training, [(0, Sampling(temperature=0))])

    def _examples(self, group: list[_Rollout]) -> list[Example]:
        """Turns one prompt's samples into examples with advantages. Equal rewards give none, but for the KL term."""
        rewards = [reply.reward for reply in group]
        (question,) = self.plan.data.training.examples[group[0].example]
        prompt = question.tokens
        mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards)
        differ = deviation > 1e-9 * abs(mean)
        return [
            [
                LabelledSequence(
                    prompt + array("i", reply.tokens),
                    array("i", range(len(prompt), len(prompt) + len(reply.tokens))),
                    (reply.reward - mean) / deviation if differ else 0,
                    reply.logprobs,
                    question.images,
                )
            ]
            for reply in group
            if differ or self._settings.kl_coef
        ]

    async def _sample(self, data: Dataset, draws: list[tuple[int, Sampling]]) -> list[_Rollout]:
        """Samples and scores replies. The adapter's digest names the step, so no stale cached prefix is reused."""
        adapter, ends = Adapter(f"{self.plan.identity} {self.progress.step}", ""), self._text.defaults.eos_ids
        replies = [_Rollout(example) for example, _ in draws]

        def request(example: int, sampling: Sampling) -> Request:
            (question,) = data.examples[example]
            prompt = question.tokens.tolist()
            length = min(self._settings.max_tokens, data.max_length - len(prompt))
            sampling = replace(sampling, suppress_tokens=self._text.defaults.sampling.suppress_tokens)
            return Request(prompt, length, sampling, ends, logprobs=0, adapter=adapter, images=list(question.images))

        async def generate(engine: Engine, indices: range) -> None:
            with engine.submit(request(*draws[i]) for i in indices) as generation:
                async for output in generation:
                    replies[indices[output.index]].tokens += output.tokens
                    replies[indices[output.index]].logprobs += (score.logprob for score in output.scores)

        count = len(self._samplers)
        for first in range(0, len(draws), MAX_QUEUED * count):
            self._check_stop()
            wave = range(len(draws))[first : first + MAX_QUEUED * count]
            size = -(-len(wave) // count)  # neighbours share a prompt, and so an engine's prefix cache
            shares = zip(self._samplers, (wave[i : i + size] for i in range(0, len(wave), size)), strict=False)
            for error in await asyncio.gather(*starmap(generate, shares), return_exceptions=True):
                if isinstance(error, GenerationFailed):  # an empty command tells whether a crash took the adapter
                    await self._execute(ForwardBackward([], None))
                if error:
                    raise error
        for reply in replies:
            spelling = b"".join(self._text.tokenizer.token_bytes(token) for token in reply.tokens if token not in ends)
            message = {"role": "assistant", "content": spelling.decode(errors="replace")}
            reply.reward = self._reward(data.lines[reply.example], message)
        return replies
