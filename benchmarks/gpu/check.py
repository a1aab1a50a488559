"""Every check of the GPU path, and its benchmarks, on random weights of Llama 3 8B's shape. It needs no network.

Each part is a process with a deadline, so one that fails or hangs leaves the others to run. With `--device cpu` the
model is tiny, the kernels' tests are interpreted, and speeds are shown without being judged.

Usage: python -m benchmarks.gpu.check      on an idle machine. A second run finds the packages of the first.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ltserve.host.files import atomic_write

DECODE_TARGETS = {"bf16": 0.75, "fp8": 0.65, "nvfp4": 0.45}  # shares of the copy bandwidth
PREFILL_TARGET, TRAINING_TARGET = 0.6, 1.5  # speed relative to cuBLAS, and to PEFT
SPARSE_TARGET = 0.9  # speed relative to `torch.bmm`, over the six matmuls of an experts layer
MAX_UNACCOUNTED = 0.05
MAX_NATS = 0.05  # between our log-probabilities and those of transformers in bfloat16, on average
PARITY_TESTS = "kernels", "experts", "model", "sparse"
BUILD_SHARE, MIN_SECONDS = 0.6, 20  # the share of time for building; the seconds kept for each timed part


class Parts:
    def __init__(self, folder: Path, device: str, only: list[str] | None) -> None:
        self.errors: dict[str, str | None] = {}
        self.seconds: dict[str, float] = {}
        self.figures: dict[str, Any] = {}
        self._folder, self._device, self._only = folder, device, only

    def run(self, name: str, deadline: float, *arguments: object, **env: str) -> None:
        if self._only and not any(word in name for word in self._only):
            return
        log, began = self._folder / f"{name.replace(' ', '-')}.log", time.monotonic()
        with log.open("w") as out:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                stdout=out,
                stderr=out,
                env=os.environ | {"HF_HUB_OFFLINE": "1"} | env,
                start_new_session=True,
            )
        try:
            error = f"ended with status {process.returncode}" if process.wait(max(0, deadline - began)) else None
        except subprocess.TimeoutExpired:
            error = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its servers too
        lines = log.read_text(errors="replace").splitlines()
        self.errors[name], self.seconds[name] = error and "\n".join([error, *lines[-25:]]), time.monotonic() - began
        for line in lines:
            self.figures |= json.loads(line.removeprefix("figures ")) if line.startswith("figures ") else {}
        print(f"{name}: {error or 'done'}, {self.seconds[name]:.0f} s", flush=True)

    def measure(self, name: str, deadline: float) -> None:
        self.run(name, deadline, "benchmarks.gpu.measure", self._folder, self._device, *name.split())


def run_parts(parts: Parts, folder: Path, device: str, seconds: float) -> None:
    end = time.monotonic() + seconds
    built, gpu = end - (1 - BUILD_SHARE) * seconds, device == "cuda"

    def build(pool: ThreadPoolExecutor) -> None:
        parts.measure("checkpoint", built)
        for name in DECODE_TARGETS:
            pool.submit(parts.measure, f"compile {name}", built)
        parts.measure("transformers warm-up", built)

    with ThreadPoolExecutor(8) as pool:  # nothing is timed meanwhile
        tests = "pytest", "-q", "--tb=short", "-m", "" if gpu else "not slow"
        parity = *tests, "-n", 4 if gpu else 1, *(f"tests/gpu/test_{name}.py" for name in PARITY_TESTS)
        pool.submit(parts.run, "kernel and model parity", built, *parity, TRITON_INTERPRET=str(int(not gpu)))
        ranks = *tests, "-m", "", "tests/gpu/test_package.py", "-k", "tp"
        pool.submit(parts.run, "two ranks", built, *ranks, LT_TEST_DEVICE=device)
        build(pool)
    timed = ["roofs", "sparse", *(f"serve {name}" for name in DECODE_TARGETS), "transformers", "peft"]
    for name in timed:  # each leaves the rest some time, in case it hangs
        parts.measure(name, end - MIN_SECONDS * timed[::-1].index(name))


def judge(figures: dict[str, Any], *, speeds: bool) -> list[tuple[str, float | None, str, bool | None]]:
    """Each check's figure, its bound, and whether it holds. A figure is None if a part that it needs has failed."""

    def ratio(ours: str, theirs: str) -> float | None:
        return figures[ours] / figures[theirs] if ours in figures and theirs in figures else None

    scores = figures.get("bf16 logprobs"), figures.get("transformers logprobs")
    nats = sum(abs(a - b) for a, b in zip(*scores, strict=True)) / len(scores[0]) if all(scores) else None
    most = [("log-probabilities against transformers, nats", nats, MAX_NATS)]
    most += [("loss after tuning, of that before", ratio("last loss", "first loss"), 0.99)]
    most += [
        (f"{name} ledger: unaccounted, of the system's count", figures.get(f"{name} unaccounted"), MAX_UNACCOUNTED)
        for name in DECODE_TARGETS
    ]
    least = [
        (f"{name} decode, of the copy bandwidth", ratio(f"{name} bytes/s", "copy bytes/s"), share)
        for name, share in DECODE_TARGETS.items()
    ]
    least += [
        ("bf16 decode, of compiled transformers", ratio("bf16 tokens/s", "transformers tokens/s"), 1),
        ("bf16 prefill, of cuBLAS", ratio("bf16 prefill FLOP/s", "matmul FLOP/s"), PREFILL_TARGET),
        ("LoRA training, of PEFT", ratio("training tokens/s", "peft tokens/s"), TRAINING_TARGET),
        ("block-sparse matmuls, of bmm", figures.get("slowest sparse layer, of bmm"), SPARSE_TARGET),
    ]
    rows = [(name, value, f"at most {bound}", value is not None and value <= bound) for name, value, bound in most]
    for name, value, bound in least:
        rows.append((name, value, f"at least {bound}", value is not None and (value >= bound if speeds else None)))
    return rows


def main(device: str, folder: Path, seconds: float, only: list[str] | None) -> None:
    (folder := folder.absolute() / device).mkdir(parents=True, exist_ok=True)
    run_parts(parts := Parts(folder, device, only), folder, device, seconds)
    rows, verdicts = judge(parts.figures, speeds=device == "cuda"), {True: "ok", False: "FAILED", None: "not judged"}
    lines = [f"# {parts.figures.get('machine', device)}", "", "| Part | Result | Seconds |", "|---|---|---|"]
    lines += (f"| {name} | {verdicts[not error]} | {parts.seconds[name]:.0f} |" for name, error in parts.errors.items())
    lines += "", "| Check | Measured | Bound | Result |", "|---|---|---|---|"
    lines += (
        f"| {name} | {'none' if value is None else f'{value:.3g}'} | {bound} | {verdicts[held]} |"
        for name, value, bound, held in rows
    )
    lines += "", "| Figure | Value |", "|---|---|"
    lines += (f"| {name} | {value:.4g} |" for name, value in parts.figures.items() if isinstance(value, float))
    lines += (f"\n## {name}\n\n```\n{error}\n```" for name, error in parts.errors.items() if error)
    with atomic_write(folder / "report.md") as file:
        file.write((report := "\n".join(lines) + "\n").encode())
    print(f"\n{report}\nThis is in {folder / 'report.md'}, beside each part's log.")
    sys.exit(any(parts.errors.values()) or any(held is False for *_, held in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--folder", type=Path, default=Path("gpu-check"), help="Working folder; a GPU run takes 45 GB.")
    parser.add_argument("--seconds", type=float, default=570, help="Time limit for all the parts together.")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="Run only the parts with one of these in their name.")
    main(**vars(parser.parse_args()))
