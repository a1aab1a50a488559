"""The worker dies, freezes or is left behind."""

import asyncio
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from ltserve.engine.engine import Engine
from ltserve.executor.supervisor import STALL_SECONDS
from ltserve.executor.worker import Worker
from ltserve.host.tasks import race
from ltserve.package.reader import Package
from ltserve.spec.errors import GenerationFailed
from ltserve.spec.options import EngineOptions
from ltserve.spec.request import Request
from ltserve.spec.step import FRAME_HEADER, StepPlan
from tests.checkpoints import random_ids
from tests.harness import serving, wait_until

LONG = {"max_tokens": 1500, "ignore_eos": True, "seed": 3}


def stream(server, prompt, midway):
    body = {"model": server.model, "prompt": prompt, "stream": True, **LONG}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        chunks = [json.loads(next(lines)[6:])]
        midway()
        return chunks + [json.loads(line[6:]) for line in lines]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stream_survives_its_worker_and_a_replaced_package(tiny_package, tmp_path):
    package = shutil.copy(tiny_package, tmp_path / "model.pt2")
    with serving(package) as server:
        expected = server.complete("Once", **LONG)["choices"][0]["text"]
        (tmp_path / "next").write_bytes(b"next week's model")
        (tmp_path / "next").replace(package)

        def kill():
            server.worker().kill()
            wait_until(lambda: server.status("/health") == 503)
            assert server.status("/live") == 200
            assert server.metric("num_requests_waiting") == 1

        assert "".join(chunk["choices"][0]["text"] for chunk in stream(server, "Once", kill)) == expected
        assert server.status("/health") == 200
        assert server.metric("worker_restarts_total") == 1


def test_a_crash_loop_ends_in_errors_and_a_failing_exit(tiny_package):
    with serving(tiny_package) as server:

        def keep_killing():
            for _ in range(4):
                worker = server.worker()
                worker.kill()
                wait_until(lambda old=worker: not old.is_running())
                wait_until(lambda: server.process.poll() is not None or psutil.Process(server.process.pid).children())

        assert "died 3 times in a row" in stream(server, "Once", keep_killing)[-1]["error"]["message"]
        assert server.process.wait(30) == 1
        assert "Traceback" not in server.log


def test_requests_that_kill_workers_fail_and_the_engine_goes_on(tiny_package, monkeypatch):
    send = Worker.send

    def deadly(worker, frame):
        plan = msgspec.msgpack.decode(frame[FRAME_HEADER.size :], type=StepPlan)
        worker.kill() if any(666 in chunk.tokens for chunk in plan.chunks) else send(worker, frame)

    async def outcome(prompt):
        try:
            return [output.finish_reason async for output in engine.submit([Request(prompt, 1)])]
        except GenerationFailed as error:
            return str(error)

    async def ask():
        outcomes.extend(await asyncio.gather(*map(outcome, [[666], [666, 1], [5]])))

    monkeypatch.setattr(Worker, "send", deadly)
    engine, outcomes = Engine(Package.open(tiny_package), EngineOptions()), []
    asyncio.run(race(engine.run(), ask()))
    assert outcomes == [*["2 workers died while computing this request"] * 2, ["length"]]


@pytest.mark.slow
def test_a_frozen_worker_fails_health_only_while_it_owes_a_step(tiny_package):
    with serving(tiny_package) as server, ThreadPoolExecutor(1) as pool:
        worker = server.worker()
        worker.suspend()
        time.sleep(STALL_SECONDS + 3)
        assert server.status("/health") == 200
        reply = pool.submit(server.complete, "Hi", max_tokens=2, ignore_eos=True)
        wait_until(lambda: server.status("/health") == 503, timeout=STALL_SECONDS + 6)
        assert server.status("/live") == 200
        worker.resume()
        assert reply.result()["usage"]["completion_tokens"] == 2
        assert server.status("/health") == 200


@pytest.mark.slow
def test_one_long_step_does_not_fail_health(smol_package):
    with serving(smol_package) as server, ThreadPoolExecutor(1) as pool:
        worker, began = server.worker(), time.monotonic()
        reply = pool.submit(server.complete, random_ids(250), max_tokens=1)
        while time.monotonic() - began < STALL_SECONDS + 4:  # given a hundredth of the CPU, as a large model would feel
            worker.suspend()
            time.sleep(0.7)
            assert server.status("/health") == 200
            worker.resume()
            time.sleep(0.012)
        worker.suspend()
        assert not reply.done()
        worker.resume()
        assert reply.result()["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("state", ["starting", "idle", "frozen"])
def test_no_worker_outlives_a_killed_server(tiny_package, state):
    with serving(tiny_package, wait=state != "starting") as server:
        (worker,) = wait_until(psutil.Process(server.process.pid).children)
        if state == "frozen":
            worker.suspend()
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        server.process.kill()
        wait_until(lambda: gone(worker), timeout=10)


def test_an_idle_server_wakes_no_thread_of_its_own(tiny_package):
    with serving(tiny_package) as server:
        server.complete("Hi", max_tokens=4)
        server.http.close()
        processes = [psutil.Process(server.process.pid), server.worker()]
        threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
        # gRPC's core has timers that no option turns off. They tick about once a second on each of these threads.
        theirs = [thread.name() in ("grpc_global_tim", "event_engine", "lifeguard") for thread in threads]

        def quiet():
            before = [sum(thread.num_ctx_switches()) for thread in threads]
            time.sleep(2)
            wakes = [sum(thread.num_ctx_switches()) - count for thread, count in zip(threads, before, strict=True)]
            return all(count <= 10 * ticking for count, ticking in zip(wakes, theirs, strict=True))

        wait_until(quiet, timeout=10)
        wait_until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads), timeout=10)
