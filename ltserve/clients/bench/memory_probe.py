"""Runs a planned workload on a real `lt-serve`, to measure its memory."""

import asyncio
import contextlib
import os
import random
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ltserve.clients.bench.watch import connect, record
from ltserve.clients.bench.workload import BenchRequest
from ltserve.clients.http import ConnectionFailed, ErrorReply, FileObject, HttpClient
from ltserve.host.ports import free_port
from ltserve.package.adapter import AdapterFiles, Lora, TrainingRecord
from ltserve.package.lora_config import LoraConfig
from ltserve.package.reader import Package
from ltserve.profiling.budget import head_rows
from ltserve.profiling.forecast import Workload
from ltserve.profiling.recording import Recorder
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import EngineOptions
from ltserve.spec.step import ANSWER_SECONDS

OUTPUT_TOKENS = 16  # for each request; the rest of its length is prompt
STOP_SECONDS = 30
WORK_SECONDS = 24 * 3600
_PASSED_ON = (
    "threads",
    "memory",
    "host_memory",
    "speculate",
    "draft_model",
    "max_adapters",
    "max_lora_rank",
    "train_memory",
)


async def measure_workload(package: Package, options: EngineOptions, work: Workload) -> Recorder:
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        folder, key = Path(scratch), secrets.token_hex(16)
        flags = {name: getattr(options, name) for name in _PASSED_ON}
        flags |= {"data_dir": folder / "data", "port": port, "grpc_port": 0}
        flags |= {"max_model_len": work.tokens, "max_num_seqs": work.sequences, "max_waiting": work.sequences}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
        adapters = _write_adapters(package, options.max_lora_rank, work.adapters, folder)
        arguments += (f"--adapter={name}={folder / name}" for name in adapters)
        with _serving([package.name, *arguments], key) as process:
            async with connect(f"http://127.0.0.1:{port}", key, use_proxies=False) as server:
                try:
                    await asyncio.wait_for(_await_health(server, process), ANSWER_SECONDS)
                    return await asyncio.wait_for(record(server, _load(server, package, work, adapters)), WORK_SECONDS)
                except TimeoutError:
                    raise LtserveError("the server did not finish the workload in time") from None


@contextlib.contextmanager
def _serving(arguments: list[str], key: str) -> Iterator[subprocess.Popen[bytes]]:
    # Variables that were meant for a real server must not reach this one.
    kept = ("LT_CACHE_DIR", "LT_CPU_ISA")
    env = {name: value for name, value in os.environ.items() if name in kept or not name.startswith("LT_")}
    env |= {"LT_API_KEY": key, "LT_LOG_REQUESTS": "false", "WORLD_SIZE": "1"}
    command = [sys.executable, "-P", "-c", "from ltserve.cli.serve import main; main()", *arguments]
    process = subprocess.Popen(command, env=env, stdout=sys.stderr)
    try:
        yield process
    finally:
        process.kill()  # its workers end with it
        process.wait(STOP_SECONDS)


async def _await_health(server: HttpClient, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with contextlib.suppress(ConnectionFailed, ErrorReply):
            await server.read("GET", "/health")
            return
        await asyncio.sleep(0.1)
    raise LtserveError("the server did not start")


def _write_adapters(package: Package, rank: int | None, count: int, folder: Path) -> list[str]:
    manifest, projections = package.manifest, package.native().projections
    config = LoraConfig.of([each.name for each in projections], projections, rank or manifest.max_lora_rank, 8)
    origin = TrainingRecord(manifest.name, manifest.weights_digest, "", None, None, {}, 0)
    for seed in range(count):
        lora = Lora(config, Lora.fresh(config, projections, seed).factors, origin)
        AdapterFiles.encode(lora).write(folder / f"adapter-{seed}")
    return [f"adapter-{seed}" for seed in range(count)]


async def _load(server: HttpClient, package: Package, work: Workload, adapters: list[str]) -> None:
    base, native, decoded = package.manifest.name, package.native(), min(OUTPUT_TOKENS, work.tokens - 1)
    vocabulary, length = range(package.manifest.vocab_size), work.tokens - decoded
    prompts = [random.choices(vocabulary, k=length) for _ in range(work.sequences)]

    async def complete(model: str, prompt: list[int], **options: Any) -> None:
        body = {"model": model, "prompt": prompt, "ignore_eos": True, "temperature": 0, **options}
        await server.read("POST", "/v1/completions", json=body, timeout=WORK_SECONDS)

    async def score() -> None:
        """Scores a prompt long enough to fill the largest logits tensor that a step may hold."""
        rows = head_rows(len(vocabulary), native.platform.target)
        await complete(base, prompts[0][: rows + 1], max_tokens=1, echo=True, logprobs=0)

    await score()
    for name in adapters:
        await complete(name, prompts[0][:1], max_tokens=1)
    await asyncio.gather(*(complete(base, prompt, max_tokens=decoded) for prompt in prompts))
    if work.train_tokens:
        job = await _start_job(server, package, work.train_tokens, work.train_rank)
        while not job["finished_at"]:
            await asyncio.sleep(0.05)
            await score()
            job = await server.json(dict[str, Any], "GET", f"/v1/fine_tuning/jobs/{job['id']}")
        if job["status"] != "succeeded":
            raise LtserveError(f"the job failed: {job['error']['message']}")


async def _start_job(server: HttpClient, package: Package, tokens: int, rank: int) -> Any:
    """Starts a job with the largest microbatches: one longest example, and as many tokens as fit beside it."""
    base, stages, room = package.manifest.name, package.manifest.layout.pp, package.native().max_tokens
    filler = [tokens] * (room // tokens) + [room % tokens - 4]
    sizes = [size for size in (tokens, *filler) if size > 0] * stages
    lines = [await _example(server, size, tokens) for size in sizes]
    upload = {"file": ("workload.jsonl", msgspec.json.Encoder().encode_lines(lines))}
    file = await server.json(FileObject, "POST", "/v1/files", data={"purpose": "fine-tune"}, files=upload)
    settings = {"n_epochs": 2, "batch_size": min(len(sizes), 256), "rank": rank}
    body = {"model": base, "training_file": file.id, "hyperparameters": settings}
    return await server.json(dict[str, Any], "POST", "/v1/fine_tuning/jobs", json=body)


async def _example(server: HttpClient, size: int, limit: int) -> dict[str, str]:
    """A random answer of up to `size` words, shortened until the example and its end token fit in `limit` tokens."""
    prompt, *words = BenchRequest(1 + size, 0).prompt().split()
    while len(words) > 1:
        text = {"prompt": " ".join([prompt, *words])}
        if (excess := (await server.json(dict[str, Any], "POST", "/tokenize", json=text))["count"] + 1 - limit) <= 0:
            break
        del words[max(1, len(words) - excess) :]
    return {"prompt": prompt, "completion": " " + " ".join(words)}
