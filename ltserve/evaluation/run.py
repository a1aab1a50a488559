"""Putting every case to every model."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ltserve.evaluation import measures
from ltserve.evaluation.cases import Case
from ltserve.evaluation.client import Client, Reply, Unsupported, connect
from ltserve.evaluation.loss import Loss
from ltserve.evaluation.measures import Measure
from ltserve.spec.errors import LtserveError
from ltserve.text.scorer import Scorer


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None
    max_tokens: int | None
    concurrency: int
    timeout: float  # for one request


@dataclass
class Outcome:
    reply: Reply
    scores: dict[Measure, float]
    tokens: int = 0  # that the loss is the mean of
    no_loss: str | None = None  # why


@dataclass
class Run:
    client: Client
    loss: Loss
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # by the case's index


def run(
    target: Target, models: list[str], cases: list[Case], scorer: Scorer | None, done: Callable[[], None]
) -> list[Run]:
    http = connect(target.url, target.api_key)
    clients = [Client(http, model, target.timeout) for model in models]
    runs = [Run(client, Loss(client)) for client in clients]
    with asyncio.Runner() as loop:
        try:
            loop.run(_probe(runs, cases))
            # The first case goes alone, so that a broken scorer is found before the long wait. The scorer runs between
            # rounds, where a slow one cannot make a request miss its deadline.
            for indices in range(1), range(1, len(cases)):
                loop.run(_ask_all(target, runs, cases, indices, done))
                if scorer:
                    _score(scorer, runs, cases, indices)
        finally:
            loop.run(http.aclose())
    return runs


async def _probe(runs: list[Run], cases: list[Case]) -> None:
    firsts = {case.is_chat: case for case in reversed(cases)}
    for each in runs:
        for case in firsts.values():
            with _naming(case, each):
                await each.loss.probe(chat=case.is_chat)


async def _ask_all(
    target: Target, runs: list[Run], cases: list[Case], indices: range, done: Callable[[], None]
) -> None:
    queue = ((index, each) for index in indices for each in runs)

    async def user() -> None:
        for index, each in queue:
            with _naming(cases[index], each):
                each.outcomes[index] = await _ask(each, cases[index], target.max_tokens)
            done()

    try:
        async with asyncio.TaskGroup() as users:
            for _ in range(target.concurrency):
                users.create_task(user())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _ask(run: Run, case: Case, max_tokens: int | None) -> Outcome:
    reply = await run.client.ask(case, max_tokens)
    scores = measures.rates(case, reply.answer)
    try:
        logprobs = await run.loss.logprobs(case)
    except Unsupported as error:
        return Outcome(reply, scores, no_loss=str(error))
    return Outcome(reply, scores | {Measure.LOSS: -sum(logprobs) / len(logprobs)}, tokens=len(logprobs))


def _score(scorer: Scorer, runs: list[Run], cases: list[Case], indices: range) -> None:
    for index in indices:
        for each in runs:
            outcome = each.outcomes[index]
            with _naming(cases[index], each):
                outcome.scores[Measure.SCORER] = scorer(cases[index].source, outcome.reply.message)


@contextmanager
def _naming(case: Case, run: Run) -> Iterator[None]:
    try:
        yield
    except LtserveError as error:
        raise LtserveError(f"line {case.line}, model {run.client.model}: {error}") from None
