"""A worker that waits for the disk is left to finish, while one that is frozen is still replaced."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ltserve.executor import supervisor
from ltserve.host.ports import free_port
from ltserve.spec.errors import LtserveError
from ltserve.spec.hosts import Activity
from ltserve.spec.step import ANSWER_SECONDS
from tests.adapters import chats, finish, make_adapter, start_job
from tests.harness import serving, wait_until
from tests.parallel.ranks import host_environment

KILL_SECONDS = 3
OUTLAST_SECONDS = KILL_SECONDS + 4  # the supervisor's first ticks only take readings

# Every process of a server imports this. A worker that finds a named pipe for a call waits on it, and uses no CPU.
SITECUSTOMIZE = f"""
import os, pathlib, sys

def gated(name, call):
    def wait_and_call(*arguments):
        gate = pathlib.Path(__file__).with_name(name)
        if gate.is_fifo():
            gate.with_suffix(".reached").write_text(str(os.getpid()))
            if name == "kernel":  # the parent of a vfork sleeps uninterruptibly, as in a page fault
                opening = os.POSIX_SPAWN_OPEN, 0, str(gate), os.O_RDONLY, 0
                os.posix_spawn("/bin/sh", ["sh", "-c", ":"], {{}}, file_actions=[opening])
            else:
                os.close(os.open(gate, os.O_RDONLY))
        return call(*arguments)
    return wait_and_call

if "ltserve.worker" in sys.orig_argv:
    os.fsync = gated("fsync", os.fsync)
    pathlib.Path.read_bytes = gated("read", pathlib.Path.read_bytes)
    import socket
    socket.socket.recv = gated("hang", gated("kernel", socket.socket.recv))
else:
    from ltserve.executor import supervisor
    supervisor.STALL_SECONDS, supervisor.KILL_SECONDS = 2, {KILL_SECONDS}
    supervisor.ANSWER_SECONDS = int(os.environ.get("ANSWER_SECONDS", supervisor.ANSWER_SECONDS))
"""


class Gates:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}

    @contextlib.contextmanager
    def closed(self, name):
        """Yields a function that waits until a worker is held at that call, and returns the worker."""
        gate, reached = self._folder / name, self._folder / f"{name}.reached"
        reached.write_text("")
        os.mkfifo(gate)
        try:
            yield lambda: psutil.Process(int(wait_until(reached.read_text, timeout=120)))
        finally:
            writer = os.open(gate, os.O_RDWR)
            gate.unlink()
            os.close(writer)


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path / "gates")


@pytest.mark.parametrize(
    ("states", "seconds"),
    [
        (["running", "running"], supervisor.KILL_SECONDS),
        (["disk", "running"], ANSWER_SECONDS),
        (["running", "blocked"], ANSWER_SECONDS),
        (["disk", "stopped"], supervisor.KILL_SECONDS),
        (["stopped", "blocked"], supervisor.KILL_SECONDS),
    ],
)
def test_how_long_ranks_that_use_no_cpu_are_waited_for(states, seconds, monkeypatch):
    polls, sleep = [], asyncio.sleep

    class SilentPool:
        def __init__(self, spec):
            polls.append(0)

        async def listen(self, on_answer):
            await asyncio.Event().wait()

        def activity(self):
            polls[-1] += 1  # the supervisor asks once a second
            return [Activity(0, state) for state in states]

        def training_error(self):
            return None

        def close(self):
            return -9

    monkeypatch.setattr(supervisor, "WorkerPool", SilentPool)
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))
    with pytest.raises(LtserveError, match="died 3 times in a row"):
        asyncio.run(supervisor.Supervisor(None).run(print, print, lambda: False, print))
    assert polls == [seconds] * supervisor.CRASH_LOOP


@pytest.mark.slow
def test_a_slow_fsync_is_waited_for_unless_the_worker_is_stopped(tiny_package, gates):
    with serving(tiny_package, env=gates.env) as server:
        with gates.closed("fsync") as held:
            job = start_job(server, chats(4), n_epochs=1)
            worker = held()
            time.sleep(OUTLAST_SECONDS)
            assert server.status("/health") == 200
            assert server.metric("worker_restarts_total") == 0
            worker.suspend()
            wait_until(lambda: not worker.is_running())
        finish(server, job)


@pytest.mark.slow
def test_a_slow_disk_delays_the_start_and_an_adapters_first_request(tiny_package, tiny_folder, gates, tmp_path):
    adapter = make_adapter(tiny_folder, tmp_path / "adapter")
    env = gates.env | {"LT_CACHE_DIR": str(tmp_path / "cache")}  # into which the worker unpacks its libraries
    with contextlib.ExitStack() as stack:
        with gates.closed("fsync") as held:
            server = stack.enter_context(serving(tiny_package, "--adapter", f"a={adapter}", env=env, wait=False))
            worker = held()
            time.sleep(OUTLAST_SECONDS)
        wait_until(lambda: server.status("/health") == 200)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        with gates.closed("read") as held:
            reply = pool.submit(server.complete, "Hi", model="a", max_tokens=2, ignore_eos=True)
            held()
            time.sleep(OUTLAST_SECONDS)
        assert reply.result()["usage"]["completion_tokens"] == 2
        assert server.worker() == worker

        # Once the disk has answered, a worker that hangs has no excuse.
        with gates.closed("hang"):
            reply = pool.submit(server.complete, "Hi", max_tokens=2, ignore_eos=True)
            wait_until(lambda: not worker.is_running())
        assert reply.result()["usage"]["completion_tokens"] == 2


@pytest.mark.slow
def test_a_disk_that_never_answers_meets_the_deadline(tiny_package, gates):
    with serving(tiny_package, env=gates.env | {"ANSWER_SECONDS": "30"}) as server:
        with gates.closed("fsync") as held:
            job = start_job(server, chats(4), n_epochs=1)
            worker = held()
            wait_until(lambda: not worker.is_running(), timeout=60)
            assert "has not answered for 30 s" in server.log
        finish(server, job)


@pytest.mark.slow
def test_a_slow_disk_on_another_host_is_waited_for(grid_package, gates, tmp_path):
    port, theirs = free_port(), Gates(tmp_path / "follower")
    env = theirs.env | host_environment(1, 2, port) | {"LT_CACHE_DIR": str(tmp_path / "cache")}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving(grid_package, env=gates.env | host_environment(0, 2, port), wait=False))
        with theirs.closed("fsync") as held:
            stack.enter_context(serving(grid_package, env=env, wait=False))
            worker = held()
            time.sleep(3 * OUTLAST_SECONDS)  # the other ranks must first finish loading, and fall idle
        wait_until(lambda: server.status("/health") == 200, timeout=120)
        assert worker.is_running()
        assert "has not answered" not in server.log


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux reports an uninterruptible wait")
def test_an_unannounced_wait_in_the_kernel_fails_health_but_is_waited_for(tiny_package, gates):
    with serving(tiny_package, env=gates.env) as server, ThreadPoolExecutor(1) as pool:
        with gates.closed("kernel") as held:
            reply = pool.submit(server.complete, "Hi", max_tokens=2, ignore_eos=True)
            worker = held()
            time.sleep(OUTLAST_SECONDS)
            assert server.status("/health") == 503
        assert reply.result()["usage"]["completion_tokens"] == 2
        assert server.worker() == worker
