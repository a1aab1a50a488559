"""lt-tune's speed and peak memory on a file, and what checkpointing saves on 2,048-token examples.

Usage: python benchmarks/training.py MODEL.pt2 TRAIN.jsonl      Linux, on an idle machine.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SECONDS = 3600


def tune(package: Path, data: Path, *options: str) -> tuple[str, float, float]:
    """Runs `lt-tune`, and returns its summary line, its total seconds, and the sum of its processes' peaks in MiB."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as out:
        command = [Path(sys.executable).with_name("lt-tune"), package, "--data", data, "-o", out, "--epochs", "1"]
        began = time.perf_counter()
        process = psutil.Popen([*command, *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        while process.poll() is None and time.perf_counter() - began < SECONDS:
            with contextlib.suppress(psutil.Error, OSError):
                for each in process, *process.children():
                    if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{each.pid}/status").read_text()):
                        peaks[each.pid] = int(found[1])
            time.sleep(0.1)
        if process.poll() != 0:
            sys.exit("lt-tune failed; run it alone to see why")
    return process.stdout.read().rpartition(": ")[2].strip(), time.perf_counter() - began, sum(peaks.values()) / 1024


def main(package: Path, train: Path) -> None:
    print("{}; {:.1f} s in all; peak {:.0f} MiB".format(*tune(package, train, "--batch-size", "8")))
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder) / "short.jsonl", Path(folder) / "long.jsonl"
        for path, tokens in (short, 4), (long, 2048):  # the prompt and the end token are two of them
            lines = (json.dumps({"prompt": str(i), "completion": " word" * (tokens - 2)}) for i in range(2))
            path.write_text("\n".join(lines))
        *_, floor = tune(package, short)
        above = []
        for flag in "--no-gradient-checkpointing", "--gradient-checkpointing":
            said, _, peak = tune(package, long, flag)
            above.append(peak - floor)
            print(f"{flag:28} {said}; {above[-1]:.0f} MiB more than on 4 tokens")
    print(f"checkpointing saves {1 - above[1] / above[0]:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("train", type=Path)
    main(**vars(parser.parse_args()))
