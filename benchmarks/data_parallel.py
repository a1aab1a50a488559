"""LoRA on two ranks beside one, with two threads in all, in turns.

Usage: python benchmarks/data_parallel.py MODEL.pt2 TRAIN.jsonl [lt-tune's options]      Linux, on an idle machine.
"""

import statistics
import sys
from pathlib import Path

from training import tune

ROUNDS = 3


def main(package: str, data: str, *options: str) -> None:
    rates: dict[tuple[str, ...], list[float]] = {(): [], ("--dp", "2"): []}
    for _ in range(ROUNDS):
        for layout, found in rates.items():
            said, *_ = tune(Path(package), Path(data), "--threads", "2", *options, *layout)
            found.append(float(said.split()[-2]))
    one, two = map(statistics.median, rates.values())
    print(f"one rank {one:.0f} tokens/s, --dp 2 {two:.0f} tokens/s, {two / one:.2f}x")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
