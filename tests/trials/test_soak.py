"""`make soak`: traffic, adapter swaps, training and killed workers, for `MINUTES`, on the arrivals of `TRACE`."""

import asyncio
import itertools
import os
import statistics
import time

import httpx
import psutil

from tests.adapters import ENDED, chats, finish, make_adapter, start_job
from tests.harness import SMOL, in_flight, memory_for, serving, wait_until
from tests.serving.wire import post
from tests.trials.traffic import Traffic, body_of, calls_of, scored

SECONDS = 60 * float(os.environ.get("MINUTES") or 20)
LOAD = 0.3  # of what the machine can serve; training takes half, and arrivals come in bursts
TRAIN_MEMORY = 512 << 20
GROWTH = 24 << 20  # bytes by which a process may differ between two late quarters


def swap(server, version):
    post(server, "/v1/load_lora_adapter", lora_name="live", lora_path=version)


def fingerprints(server):
    return {model["id"]: model["system_fingerprint"] for model in server.http.get("/v1/models").json()["data"]}


def train(server):
    return start_job(server, chats(16), n_epochs=2, batch_size=4)


def result_of(server, job):
    """Its fingerprint. The model and the file are deleted."""
    job = finish(server, job)
    found = fingerprints(server)[job.fine_tuned_model]
    server.openai.models.delete(job.fine_tuned_model)
    server.openai.files.delete(job.training_file)
    return found


def held(server):
    """At rest, and apart from clients' connections, which close in their own time."""
    wait_until(lambda: not in_flight(server))
    front = psutil.Process(server.process.pid)
    return {
        "descriptors": [each.num_fds() - len(each.net_connections("tcp")) for each in (front, server.worker())],
        "processes": len(front.children(recursive=True)),
        "blocks": server.metric("kv_cache_usage_perc"),
    }


class Soak:
    def __init__(self, server):
        self.server, self.killed, self.results, self.memory = server, [], [], []
        self._versions, self._job = itertools.cycle("bca"), None

    async def run(self, calls):
        async with httpx.AsyncClient(base_url=self.server.url, timeout=None, trust_env=False) as client:
            self.traffic = Traffic(client, [self.server.model, "live"])
            began = time.monotonic()
            await asyncio.gather(*map(self.traffic.send, calls[:32]))
            rate = LOAD * 32 / (time.monotonic() - began)
            self.results.append(result_of(self.server, train(self.server)))
            self.before = held(self.server)
            async with asyncio.TaskGroup() as group:
                group.create_task(self.traffic.replay(calls, len(calls) / calls[-1].at / rate, SECONDS))
                group.create_task(self._every(7, lambda: swap(self.server, next(self._versions))))
                group.create_task(self._every(2, self._keep_training))
                # The last worker lives for half of the run, so that its memory can be judged too.
                group.create_task(self._every(max(45, SECONDS / 16), self._kill, SECONDS / 2))
                group.create_task(self._every(SECONDS / 200, self._measure))
        self.results.append(result_of(self.server, self._job))

    async def _every(self, seconds, act, until=SECONDS):
        end = time.monotonic() + until
        while time.monotonic() + seconds < end:
            await asyncio.sleep(seconds)
            await asyncio.to_thread(act)

    def _keep_training(self):
        if self._job and self.server.jobs.retrieve(self._job.id).status in ENDED:
            self.results.append(result_of(self.server, self._job))
            self._job = None
        self._job = self._job or train(self.server)

    def _kill(self):
        self.killed.append(worker := self.server.worker())
        worker.kill()

    def _measure(self):
        front = psutil.Process(self.server.process.pid)
        try:
            self.memory.append((front.memory_info().rss, sum(each.memory_info().rss for each in front.children())))
        except psutil.NoSuchProcess:
            self.memory.append(self.memory[-1])


def test_soak(smol_package, tmp_path):
    for seed, version in enumerate("abc"):
        make_adapter(SMOL, tmp_path / "adapters" / version, seed, lora_alpha=1)
    # A pool so small that blocks are evicted and requests preempted, and fewer slots than versions.
    memory = memory_for(smol_package, 48, max_model_len=1024, max_adapters=2, train_memory=TRAIN_MEMORY)
    options = "--max-model-len", 1024, "--adapter-dir", tmp_path / "adapters", "--no-log-requests"
    tight = "--memory", memory, "--train-memory", TRAIN_MEMORY, "--max-adapters", 2, "--speculate", "ngram"
    with serving(smol_package, *options, *tight, "--data-dir", tmp_path / "data") as server:
        swap(server, "a")
        asyncio.run((soak := Soak(server)).run(calls_of(os.environ.get("TRACE"))))
        counters = "generation_tokens", "num_preemptions", "spec_decode_num_accepted_tokens", "worker_restarts"
        counted = {name: int(server.metric(f"{name}_total")) for name in counters}
        after = held(server)
        wait_until(lambda: len(psutil.Process(server.process.pid).net_connections("tcp")) < 16)

    quarter = len(soak.memory) // 4
    third, fourth = (
        [statistics.quantiles(sizes, n=10)[-1] for sizes in zip(*soak.memory[i * quarter :][:quarter], strict=True)]
        for i in (2, 3)
    )
    print(f"requests {dict(soak.traffic.manners)}, {len(soak.results)} jobs, {counted}")
    print(f"MiB of the front and the worker, in the last two quarters: {[size // 2**20 for size in third + fourth]}")
    assert after == soak.before
    assert counted["worker_restarts"] == len(soak.killed) > 0
    assert not any(worker.is_running() for worker in soak.killed)
    assert all(late - early < GROWTH for early, late in zip(third, fourth, strict=True))
    assert len(set(soak.results)) == 1  # the first job ran undisturbed

    adapters = [word for version in "abc" for word in ("--adapter", f"{version}={tmp_path / 'adapters' / version}")]
    with serving(smol_package, *options, *adapters) as calm:
        models = {fingerprint: model for model, fingerprint in fingerprints(calm).items()}
        for (fingerprint, length, variety), tokens in soak.traffic.answers.items():
            body = body_of(length, variety, max(1, len(tokens)), models[fingerprint])
            assert scored(calm.complete(**body)["choices"][0])[: len(tokens)] == tokens
    assert {key[0] for key in soak.traffic.answers} == models.keys()
