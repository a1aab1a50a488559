"""A trace's requests, sent by clients of whom some hang up and some read slowly."""

import asyncio
import itertools
import json
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from ltserve.clients.bench.workload import BenchRequest, read_trace
from tests.checkpoints import random_ids

LENGTH_SCALE, LONGEST = 0.1, 900
PATIENCE = 180  # seconds, after which a request counts as hung


def calls_of(trace):
    """Without a trace, a seeded stand-in for a chat service's: random arrivals, and lengths with a long tail."""
    if trace:
        return read_trace(Path(trace), limit=None, time_scale=1, length_scale=LENGTH_SCALE)
    rng = random.Random(0)
    times = itertools.accumulate(rng.expovariate(1) for _ in range(20_000))
    return [
        BenchRequest(math.ceil(rng.lognormvariate(4.4, 0.9)), math.ceil(rng.lognormvariate(2.7, 0.8)), at)
        for at in times
    ]


def body_of(length, variety, output, model):
    """Prompts are few, so that each answer can be checked. A shorter answer is the start of a longer one."""
    prompt = random_ids(length, seed=length + variety)
    if variety:
        prompt = (prompt[:8] * length)[:length]  # for speculation
    options = {"seed": 1, "temperature": 1 - variety, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"model": model, "prompt": prompt, "max_tokens": output, **options}


def scored(choice):
    return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))


@dataclass
class Traffic:
    client: httpx.AsyncClient
    models: list[str]
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    answers: dict = field(default_factory=dict)  # by fingerprint, prompt length and variety: the longest
    manners: Counter = field(default_factory=Counter)

    async def replay(self, calls, time_scale, seconds):
        now = asyncio.get_running_loop().time
        began = now()
        async with asyncio.TaskGroup() as group:
            for call in itertools.takewhile(lambda call: call.at * time_scale < seconds, calls):
                await asyncio.sleep(began + call.at * time_scale - now())
                (reply_format,) = self.rng.choices(["plain", "hangs up", "slow"], [8, 1, 1])
                group.create_task(self.send(call, reply_format))

    async def send(self, call, reply_format="plain"):
        length = min(LONGEST, round(2 ** (round(2 * math.log2(call.prompt_tokens)) / 2)))
        variety, output, tokens = self.rng.randrange(2), min(call.output_tokens, 100), []
        body = body_of(length, variety, output, self.rng.choice(self.models)) | {"stream": True}
        try:
            async with (
                asyncio.timeout(self.rng.uniform(0, 2) if reply_format == "hangs up" else PATIENCE),
                self.client.stream("POST", "/v1/completions", json=body) as reply,
            ):
                async for line in reply.raise_for_status().aiter_lines():
                    if line.startswith("data: {"):
                        chunk = json.loads(line[6:])
                        assert "error" not in chunk, chunk
                        tokens += scored(chunk["choices"][0])
                        self._keep((chunk["system_fingerprint"], length, variety), tokens)
                        await asyncio.sleep(0.5 * (reply_format == "slow"))
            assert len(tokens) == output
        except TimeoutError:
            assert reply_format == "hangs up", f"no answer within {PATIENCE} s"
        self.manners[reply_format] += 1

    def _keep(self, key, tokens):
        shorter, longer = sorted([self.answers.get(key, []), tokens], key=len)
        assert longer[: len(shorter)] == shorter, f"two answers differ for {key}"
        self.answers[key] = list(longer)
