"""Every check of the GPU path, and its benchmarks, on random weights of Llama 3 8B's shape. It needs no network.

The parts run in order of value, each as a process with a deadline, and the report is written after each. Run the same
command again to go on where it stopped. With `--device cpu` the model is tiny, the kernels' tests are interpreted, and
speeds are shown without being judged.

Usage: python -m benchmarks.gpu.check      on an idle machine
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import Part, Progress
from ltserve.compile.builds import source_digest
from ltserve.host.files import write_file

DECODE_TARGETS = {"bf16": 0.75, "fp8": 0.65, "nvfp4": 0.45}  # shares of the copy bandwidth
PREFILL_TARGET, MATMUL_TARGET, TRAINING_TARGET = 0.6, 0.85, 1.5  # speed relative to cuBLAS, cuBLAS and PEFT
SPARSE_TARGET = 0.9  # speed relative to `torch.bmm`, over the six matmuls of an experts layer
MAX_UNACCOUNTED = 0.05
MAX_NATS = 0.05  # between our log-probabilities and those of transformers in bfloat16, on average
TEST_SECONDS, TIMED_SECONDS = 420, 180


def stages(folder: Path, device: str) -> list[list[Part]]:
    """A timed part has a stage to itself."""
    gpu, offline = device == "cuda", {"HF_HUB_OFFLINE": "1"}

    def tests(name: str, *arguments: object, **env: str) -> Part:
        return Part(name, ("pytest", "-q", "--tb=short", *arguments), TEST_SECONDS, env=offline | env)

    def measure(name: str, limit: float = TIMED_SECONDS, needs: str | None = None) -> Part:
        env = offline | ({"TRITON_INTERPRET": "1"} if name.startswith("tiles") and not gpu else {})
        return Part(name, ("benchmarks.gpu.measure", folder, device, *name.split()), limit, needs, env)

    def parity(name: str) -> Part:
        which = "-m", "" if gpu else "not slow", "-n", 4 * gpu, f"tests/gpu/test_{name}.py"
        return tests(f"parity of {name}", *which, TRITON_INTERPRET=str(int(not gpu)))

    def package(name: str, layout: str) -> Part:
        test = f"tests/gpu/test_package.py::test_it_answers_and_trains_as_the_cpu_does[{layout}]"
        return tests(name, "-m", "", test, LT_TEST_DEVICE=device)

    # A build has no limit of its own: Inductor's cache keeps its work from one run to the next.
    builds = [*(f"compile {name}" for name in DECODE_TARGETS), "transformers warm-up"]
    warm_ups = [measure(f"tiles warm-up {name}", TEST_SECONDS) for name in DECODE_TARGETS if gpu]
    served = [[measure(f"serve {name}", needs=f"compile {name}")] for name in DECODE_TARGETS]
    return [
        [*map(parity, ("kernels", "fusion", "model", "experts", "sparse", "recurrent", "int4"))],
        [package("a small package", "one"), package("two ranks", "tp"), measure("checkpoint"), *warm_ups],
        [measure("roofs")],
        [measure("tiles")],
        [measure("kernels")],
        [measure(name, math.inf, "checkpoint") for name in builds],
        served[0],
        *([measure(name, needs="checkpoint")] for name in ("transformers", "peft")),
        *served[1:],
        [measure("sparse")],
    ]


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
        *(
            (
                f"a layer's matmuls on {batch}, of cuBLAS",
                figures.get(f"matmuls on {batch}, of the library's"),
                MATMUL_TARGET,
            )
            for batch in ("a batch", "a prompt")
        ),
        ("LoRA training, of PEFT", ratio("training tokens/s", "peft tokens/s"), TRAINING_TARGET),
        ("block-sparse matmuls, of bmm", figures.get("slowest sparse layer, of bmm"), SPARSE_TARGET),
    ]
    rows = [(name, value, f"at most {bound}", value is not None and value <= bound) for name, value, bound in most]
    for name, value, bound in least:
        rows.append((name, value, f"at least {bound}", value is not None and (value >= bound if speeds else None)))
    return rows


def report(progress: Progress, names: list[str], device: str) -> tuple[str, bool]:
    """Returns the report in Markdown, and whether every part has passed and every check holds."""
    figures, ended, verdicts = progress.figures, progress.ended, {True: "ok", False: "FAILED", None: "not judged"}
    rows = judge(figures, speeds=device == "cuda")
    lines = [f"# {figures.get('machine', device)}", "", "| Part | Result | Seconds |", "|---|---|---|"]
    for name in names:
        result = f"{verdicts[progress.passed(name)]} | {ended[name]['seconds']:.0f}" if name in ended else "not run |"
        lines.append(f"| {name} | {result} |")
    lines += "", "| Check | Measured | Bound | Result |", "|---|---|---|---|"
    lines += (
        f"| {name} | none | {bound} | not run |"
        if value is None
        else f"| {name} | {value:.3g} | {bound} | {verdicts[held]} |"
        for name, value, bound, held in rows
    )
    lines += "", "| Figure | Value |", "|---|---|"
    lines += (f"| {name} | {value:.4g} |" for name, value in figures.items() if isinstance(value, float))
    lines += (f"| {name} | {value} |" for name, value in figures.items() if name.startswith("tile for"))
    lines += (f"\n## {name}\n\n```\n{each['error']}\n```" for name, each in ended.items() if each["error"])
    return "\n".join(lines) + "\n", all(map(progress.passed, names)) and all(row[3] is not False for row in rows)


def main(device: str, folder: Path, seconds: float, only: list[str] | None, output: Path | None) -> None:
    (folder := folder.absolute() / device).mkdir(parents=True, exist_ok=True)
    progress, planned, output = (
        Progress(folder, source_digest()),
        stages(folder, device),
        output or folder / "report.md",
    )
    names = [part.name for stage in planned for part in stage]
    if only:
        planned = [[part for part in stage if any(word in part.name for word in only)] for stage in planned]
        for part in (part for stage in planned for part in stage):
            progress.ended.pop(part.name, None)
    progress.run(planned, seconds, lambda: write_file(output, report(progress, names, device)[0].encode()))
    text, passed = report(progress, names, device)
    write_file(output, text.encode())
    print(f"\n{text}\nThis is in {output}, and each part's log in {folder}.")
    sys.exit(not passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--folder", type=Path, default=Path("gpu-check"), help="Working folder; a GPU run takes 45 GB.")
    parser.add_argument("--seconds", type=float, default=570, help="Time limit for this run.")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="Run, or repeat, the parts with one in their name.")
    parser.add_argument("--output", type=Path, help="Where to write the report; by default in the working folder.")
    main(**vars(parser.parse_args()))
