"""What serving a package costs beside its kernels: time to the first token, time outside the kernels, and memory.

Usage: python benchmarks/serve.py MODEL.pt2 [--rounds 7]      Linux, on an idle machine.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from ltserve.host.ports import free_port
from ltserve.package.reader import Package

TOKENS = 256


@contextlib.contextmanager
def cold_server(package: Path) -> Iterator[tuple[httpx.Client, psutil.Process, float]]:
    """Starts a server with no compiler, cache or hub. Yields after its first token, with the seconds that took."""
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as home,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client,
    ):
        command = [Path(sys.executable).with_name("lt-serve"), package, "--port", str(port), "--served-model-name", "m"]
        command += ["--speculate", "off"]  # so that a step is one token
        began = time.perf_counter()
        process = subprocess.Popen(
            command, env={"HOME": home, "PATH": "", "HF_HUB_OFFLINE": "1"}, stderr=subprocess.DEVNULL
        )
        try:
            while not answers(client):
                if process.poll() is not None or time.perf_counter() - began > 300:
                    sys.exit("lt-serve did not start")
                time.sleep(0.02)
            yield client, psutil.Process(process.pid), time.perf_counter() - began
        finally:
            process.terminate()
            process.wait(30)


def answers(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.post("/v1/completions", json={"model": "m", "prompt": "Hi", "max_tokens": 1}).is_success
    return False


def kernel_seconds(client: httpx.Client) -> float:
    samples = (
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    )
    return next(sample.value for sample in samples if sample.name == "ltserve:kernel_seconds_total")


def decode(client: httpx.Client) -> tuple[float, float]:
    """Seconds a token for one stream as its client sees them, and the share of that outside the kernels."""
    body = {"model": "m", "prompt": "Once", "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    before, began = kernel_seconds(client), time.perf_counter()
    client.post("/v1/completions", json=body).raise_for_status()
    elapsed = time.perf_counter() - began
    return elapsed / TOKENS, 1 - (kernel_seconds(client) - before) / elapsed


def import_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True, timeout=300)
    return time.perf_counter() - began


def main(package: Path, rounds: int) -> None:
    native, rows = Package.open(package).native(), []
    for _ in range(rounds):
        baseline = import_seconds()
        with cold_server(package) as (client, front, first_token):
            step, outside = decode(client)
            (worker,) = front.children()
            beyond = (
                worker.memory_info().rss - native.weight_bytes - (TOKENS // native.block_size + 1) * native.block_bytes
            )
            time.sleep(0.5)
            busy = sum(sum(process.cpu_times()[:2]) for process in (front, worker))
            time.sleep(2)
            idle = sum(sum(process.cpu_times()[:2]) for process in (front, worker)) - busy
        rows.append((baseline, first_token, step * 1e3, outside, beyond / 2**20, idle))
    baseline, first_token, step, outside, beyond, idle = map(statistics.median, zip(*rows, strict=True))
    print(f"first token    {first_token:.2f} s, {first_token / baseline:.2f}x importing torch ({baseline:.2f} s)")
    print(f"decode step    {step:.2f} ms, {outside:.1%} outside the kernels")
    print(f"worker memory  {beyond:.0f} MiB beyond its weights and the KV in use")
    print(f"idle           {idle:.2f} s of CPU in 2 s, on {os.cpu_count()} cores")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    main(arguments.package, arguments.rounds)
