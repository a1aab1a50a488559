"""A server stays within `--memory`, and degrades gracefully near that limit."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from ltserve.engine.engine import Engine
from ltserve.host.tasks import race
from ltserve.package.reader import Package
from ltserve.profiling import overheads
from ltserve.spec.errors import GenerationFailed, LtserveError
from ltserve.spec.options import EngineOptions
from ltserve.spec.request import Request
from tests.adapters import chat, chats, events_of, finish, latest_step, make_adapter, start_job, wait_for
from tests.checkpoints import random_ids, served_logprobs
from tests.harness import memory_for, refusal, serving, wait_until

ONE_GIB = (1 << 30) + 2 * overheads.GPU_BUILD  # and what torch holds for a GPU that is not used

BLOCK_BYTES = 16 << 10  # of the tiny model


@contextlib.contextmanager
def watching(server):
    """Yields a list that gets each sum of the server's proportional set sizes."""
    sums, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            processes = psutil.Process(server.process.pid), *server.workers()
            sums.append(sum(process.memory_full_info().pss for process in processes))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield sums
        finally:
            done.set()
        watcher.result()


def ledger(server):
    return server.http.get("/profile").json()["models"][0]["ledgers"][0]["held"]


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [4, 24])
def test_one_gib_serves_long_prompts_and_trains(smol_package, prompts):
    with serving(smol_package, "--memory", ONE_GIB) as server, watching(server) as sums:
        server.http.timeout = 500
        with ThreadPoolExecutor(prompts) as pool:
            replies = [
                pool.submit(server.complete, random_ids(1200, i), max_tokens=4, ignore_eos=True) for i in range(prompts)
            ]
            job = start_job(server, chats(8 * prompts), n_epochs=1, batch_size=16)
            assert [reply.result()["usage"]["completion_tokens"] for reply in replies] == [4] * prompts
        finish(server, job)
        hopeless = wait_for(server, start_job(server, [chat("red " * 4000, "yes")], rank=16))
        assert "for the adapter, its gradient and the optimizer" in hopeless.error.message
        assert server.metric("worker_restarts_total") == 0
    assert 600 << 20 < max(sums) <= ONE_GIB


def test_more_than_the_container_has_is_refused(tiny_package):
    assert "and this container has" in refusal("lt-serve", tiny_package, "--port", 0, "--memory", "100TiB")


def test_a_job_gives_its_memory_back_to_a_request_and_ends_the_same(tiny_package, tiny_server):
    rows, settings, ids = chats(40), {"n_epochs": 6, "batch_size": 4, "rank": 2}, random_ids(2000)
    expected = finish(tiny_server, start_job(tiny_server, rows, **settings)).fine_tuned_model
    with serving(tiny_package, "--memory", memory_for(tiny_package, blocks=64)) as narrow:
        needs = int(wait_for(narrow, start_job(narrow, rows, **settings)).error.message.split()[3].removesuffix("MiB"))
    # Once the job has its share, less than a context is left.
    with serving(tiny_package, "--memory", memory_for(tiny_package, blocks=(needs << 20) // BLOCK_BYTES + 1)) as server:
        whole = server.metric("kv_cache_tokens")
        job = start_job(server, rows, **settings)
        wait_until(lambda: latest_step(server, job) > 2)
        left = int(server.metric("kv_cache_tokens"))
        assert left < len(ids) < whole
        assert ledger(server)["optimizer"] > 0
        assert torch.equal(served_logprobs(server, ids), served_logprobs(tiny_server, ids))
        tuned = finish(server, job).fine_tuned_model
        assert server.metric("training_recalls_total") == 1
        assert any("needs the memory" in event.message for event in events_of(server, job))
        assert torch.equal(served_logprobs(server, ids, model=tuned), served_logprobs(tiny_server, ids, model=expected))
        assert (server.metric("kv_cache_tokens"), ledger(server)["optimizer"]) == (whole, 0)


def test_a_restart_with_too_little_memory_only_pauses_a_job(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        job = start_job(server, chats(40), n_epochs=50, batch_size=1)
        wait_until(lambda: latest_step(server, job))
    with serving(tiny_package, "--data-dir", tmp_path, "--memory", memory_for(tiny_package, blocks=64)) as server:
        assert wait_for(server, job, ("paused", "failed")).status == "paused"
        assert "the job needs" in events_of(server, job)[-1].message


def test_evicted_blocks_and_adapters_come_back_from_the_host(tiny_package, tiny_folder, tmp_path):
    flags = [f"--adapter={name}={make_adapter(tiny_folder, tmp_path / name, seed)}" for seed, name in enumerate("abc")]
    memory = memory_for(tiny_package, blocks=8, host_memory=8 << 20)
    with serving(tiny_package, *flags, "--memory", memory, "--host-memory", "8MiB") as server:

        def ask(name):
            reply = server.complete(random_ids(200, ord(name)), model=name, max_tokens=8, logprobs=2, temperature=0)
            return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        first = {name: ask(name) for name in "abc"}
        assert [cached for _, cached in first.values()] == [0] * 3
        assert [ask(name) for name in "acb"] == [(first[name][0], 192) for name in "acb"]
        assert server.metric("host_cache_hits_total") > 2 * 192
        assert ledger(server)["offloaded"] > 0
        metrics = server.http.get("/metrics").text
        assert 'source="disk"} 3.0' in metrics
        assert 'source="host"} 3.0' in metrics


def drive(package, requests):
    """Each request's outputs, or its error."""
    engine, results = Engine(Package.open(package), EngineOptions(memory=ONE_GIB)), []

    async def ask():
        for request in requests:
            try:
                results.append([output async for output in engine.submit([request])])
            except GenerationFailed as error:
                results.append(error)

    asyncio.run(race(engine.run(), ask()))
    return results, engine.load()


@pytest.mark.slow
def test_a_step_that_runs_out_is_made_smaller(tiny_package, monkeypatch, caplog):
    scoring = [Request(random_ids(100), 3, prompt_logprobs=0)]
    expected, load = drive(tiny_package, scoring)
    assert load.step_tokens == 256
    monkeypatch.setattr(overheads, "step", lambda shape: 2 << 20)  # with the margin, the logits of 37 rows
    results, load = drive(tiny_package, scoring)
    assert (results, load.step_tokens) == (expected, 32)
    assert "Rank 0 ran out of memory, holding weights 7MiB" in caplog.text


def test_a_runtime_above_the_plan_comes_out_of_the_pool(tiny_package, monkeypatch):
    usual = drive(tiny_package, [Request([1], 1)])[1].kv_tokens
    monkeypatch.setattr(overheads, "WORKER_RUNTIME", 50 << 20)
    assert drive(tiny_package, [Request([1], 1)])[1].kv_tokens == pytest.approx(usual, rel=0.03)
    with pytest.raises(LtserveError, match=r"takes \d+MiB more than planned; give --memory \d+MiB with"):
        asyncio.run(Engine(Package.open(tiny_package), EngineOptions(memory=memory_for(tiny_package, blocks=64))).run())
