"""Planned against measured memory, serving and training: python benchmarks/memory.py PACKAGE...

Memory is measured twice: by the server's own processes, and from outside by psutil.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SERVING = ["--max-num-seqs", "4", "--max-model-len", "1024"]
WORKLOADS = {"serving": SERVING, "training": [*SERVING, "--train-tokens", "128"]}


def profile(package: str, options: list[str]) -> tuple[dict, int]:
    """Returns `lt-profile`'s report, and the peak total memory of the server's processes as psutil saw it."""
    command, seen = [Path(sys.executable).with_name("lt-profile"), package, "--measure", "--json", *options], 0
    with tempfile.TemporaryFile() as out, psutil.Popen(command, stdout=out, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                seen = max(seen, sum(child.memory_full_info().pss for child in process.children(recursive=True)))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"failed: {command}")
        out.seek(0)
        return json.load(out), seen


def main() -> None:
    print("| Package | Workload | Planned, MiB | Measured | From outside | Plan's error | Unaccounted |")
    for package in sys.argv[1:]:
        for name, options in WORKLOADS.items():
            report, seen = profile(package, options)
            planned, measured = report["plan"]["peak"], report["measured"]["peak"]
            unaccounted = sum(
                abs(process["held"]["unaccounted"]) for process in report["measured"]["processes"].values()
            )
            sizes = " | ".join(str(size >> 20) for size in (planned, measured, seen))
            print(
                f"| {Path(package).stem} | {name} | {sizes} | {planned / seen - 1:+.1%} | {unaccounted / seen:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
