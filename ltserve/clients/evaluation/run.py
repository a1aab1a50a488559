"""Runs every case on every model."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from statistics import fmean

from ltserve.clients.evaluation import measures
from ltserve.clients.evaluation.cases import Case
from ltserve.clients.evaluation.client import EvalClient, ModelReply, Unsupported
from ltserve.clients.evaluation.loss import LossScorer
from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.http import HttpClient
from ltserve.spec.errors import LtserveError
from ltserve.text.scorer import Scorer


@dataclass(frozen=True)
class EvalTarget:
    url: str
    api_key: str | None
    max_tokens: int | None
    concurrency: int
    timeout: float  # for one request

    def connect(self) -> HttpClient:
        return HttpClient(self.url, self.api_key, deadline=self.timeout, max_connections=None, max_keepalive=None)

    def reads_images(self) -> bool:
        """Whether any of the server's models may."""

        async def ask() -> bool:
            async with aclosing(self.connect()) as http:
                return any(card.reads_images for card in await http.models())

        return asyncio.run(ask())


@dataclass
class CaseResult:
    reply: ModelReply
    scores: dict[Metric, float]
    tokens: int = 0  # how many the loss is averaged over
    no_loss: str | None = None  # why there is no loss


@dataclass
class ModelResults:
    client: EvalClient
    loss: LossScorer
    outcomes: dict[int, CaseResult] = field(default_factory=dict)  # by the case's index


def run(
    models: list[tuple[EvalTarget, str]], cases: list[Case], scorer: Scorer | None, done: Callable[[], None]
) -> list[ModelResults]:
    """Each model comes with its server. The first one's settings apply to all."""
    target, servers = models[0][0], {server: server.connect() for server, _ in models}
    clients = [EvalClient(servers[server], model) for server, model in models]
    runs = [ModelResults(client, LossScorer(client)) for client in clients]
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
            for http in servers.values():
                loop.run(http.aclose())
    return runs


async def _probe(runs: list[ModelResults], cases: list[Case]) -> None:
    firsts = {case.is_chat: case for case in reversed(cases)}
    for each in runs:
        for case in firsts.values():
            with _error_context(case, each):
                await each.loss.probe(chat=case.is_chat)


async def _ask_all(
    target: EvalTarget, runs: list[ModelResults], cases: list[Case], indices: range, done: Callable[[], None]
) -> None:
    queue = ((index, each) for index in indices for each in runs)

    async def user() -> None:
        for index, each in queue:
            with _error_context(cases[index], each):
                each.outcomes[index] = await _ask(each, cases[index], target.max_tokens)
            done()

    try:
        async with asyncio.TaskGroup() as users:
            for _ in range(target.concurrency):
                users.create_task(user())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _ask(run: ModelResults, case: Case, max_tokens: int | None) -> CaseResult:
    reply = await run.client.ask(case, max_tokens)
    scores = measures.rates(case, reply.answer)
    try:
        logprobs = await run.loss.logprobs(case)
    except Unsupported as error:
        return CaseResult(reply, scores, no_loss=str(error))
    if case.rejected:
        with suppress(Unsupported):  # the metric's count of cases shows how many were scored
            scores[Metric.PREFERENCE] = float(fmean(logprobs) > fmean(await run.loss.logprobs(case.rejected)))
    return CaseResult(reply, scores | {Metric.LOSS: -fmean(logprobs)}, tokens=len(logprobs))


def _score(scorer: Scorer, runs: list[ModelResults], cases: list[Case], indices: range) -> None:
    for index in indices:
        for each in runs:
            outcome = each.outcomes[index]
            with _error_context(cases[index], each):
                outcome.scores[Metric.SCORER] = scorer(cases[index].source, outcome.reply.message)


@contextmanager
def _error_context(case: Case, run: ModelResults) -> Iterator[None]:
    try:
        yield
    except LtserveError as error:
        raise LtserveError(f"line {case.line}, model {run.client.model}: {error}") from None
