"""Real commands and real servers, driven as a user drives them."""

import bisect
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from ltserve.host.files import files_under
from ltserve.host.ports import free_port
from ltserve.package.reader import Package
from ltserve.profiling import capacity
from ltserve.profiling.shape import ModelShape
from ltserve.spec.options import EngineOptions

BIN = Path(sys.executable).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(predicate, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def read_files(folder):
    """The contents of the files under `folder`, by path. A running server may be deleting some meanwhile."""
    contents = {}
    for path in files_under(folder):
        with contextlib.suppress(FileNotFoundError):
            contents[path] = path.read_bytes()
    return contents


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts its background jobs deaf to it


def run(command, *args, env=None, cwd=None, timeout=500):
    argv = [BIN / command, *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}), cwd=cwd)


def under(limit):
    """A launcher of `lt-serve` that first runs that in a shell."""
    return "sh", "-c", f'{limit}; exec "$@"', "sh", BIN / "lt-serve"


def compile_package(model, output, *args, **options):
    done = run("lt-compile", model, "-o", output, *args, **options)
    assert done.returncode == 0, done.stderr
    return output


def memory_for(path, blocks, **options):
    """The `--memory` that gives a KV pool of so many blocks."""
    package = Package.open(path)
    shape = ModelShape.of(package.manifest, package.native())

    def pool(memory):
        with contextlib.suppress(capacity.InsufficientMemory):
            return capacity.plan(EngineOptions(memory=memory, **options), shape).blocks
        return 0

    return bisect.bisect_left(range(1 << 34), blocks, lo=1, key=pool)


def refusal(command, *args, env=None):
    """The one message with which a command fails."""
    done = run(command, *args, env=env)
    assert done.returncode != 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr[done.stderr.lower().rindex("error: ") :]


class Server:
    def __init__(self, process, url, log):
        self.process, self.url, self._log = process, url, log
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)

    @cached_property
    def lenient(self):
        """For OpenAI's own replies that its SDK's types lack: a paused job, base64, a chunk with no finish reason."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def jobs(self):
        return self.lenient.fine_tuning.jobs

    @cached_property
    def model(self):
        return self.http.get("/v1/models").json()["data"][0]["id"]

    @property
    def log(self):
        return self._log.read_text()

    @cached_property
    def grpc_address(self):
        return wait_until(lambda: re.search(r"gRPC at (\S+)", self.log))[1]

    def status(self, path):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path).status_code

    def workers(self):
        """By rank."""
        children = set(psutil.Process(self.process.pid).children()) - set(self.validators())
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    def validators(self):
        """The process that validates replies, if a schema has started it."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] * ("ltserve.serving.generation.validation" in child.cmdline())
        return found

    def worker(self):
        (child,) = self.workers()
        return child

    def listeners(self):
        """Of every process. gRPC's socket gives its IPv4 address in IPv6's form."""
        processes = psutil.Process(self.process.pid), *self.workers()
        found = [c.laddr for process in processes for c in process.net_connections("inet") if c.status == "LISTEN"]
        return {f"{address.ip.removeprefix('::ffff:')}:{address.port}" for address in found}

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [sample.value for family in families for sample in family.samples if sample.name == f"ltserve:{name}"]
        assert values, f"no metric {name}"
        return sum(values)

    def complete(self, prompt, **options):
        response = self.http.post("/v1/completions", json={"model": self.model, "prompt": prompt, **options})
        assert response.status_code == 200, response.text
        return response.json()


@contextlib.contextmanager
def suspended(server):
    worker = server.worker()
    worker.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()


def in_flight(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


@contextlib.contextmanager
def serving(model, *args, env=None, wait=True, launcher=(BIN / "lt-serve",)):
    port = free_port()
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as data_home:
        argv = [*launcher, model, "--port", str(port), "--grpc-port", "0", *map(str, args)]
        env = os.environ | {"XDG_DATA_HOME": data_home} | (env or {})
        process = subprocess.Popen(argv, stdout=log, stderr=log, env=env)
        server = Server(process, f"http://127.0.0.1:{port}", Path(log.name))
        try:
            if wait:
                wait_until(lambda: process.poll() is not None or server.status("/health") == 200, timeout=300)
                assert process.poll() is None, server.log
            yield server
        finally:
            server.http.close()
            process.kill()
            process.wait(30)
            print(server.log)  # pytest shows it if the test has failed
