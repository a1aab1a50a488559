"""The loss over 100 steps on two ranks: AdamW with a float32 wire and with an FP8 one, and Muon.

Usage: python benchmarks/loss_curves.py MODEL TRAIN.jsonl TEST.jsonl [lt-tune's options]
"""

import csv
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, BATCH, WINDOW, SECONDS = 100, 4, 20, 3600
RUNS = {"AdamW": (), "AdamW, FP8 wire": ("--wire", "fp8"), "Muon": ("--optimizer", "muon")}


def losses(model: str, train: Path, test: str, out: Path, options: tuple[str, ...]) -> list[float]:
    """The mean training loss of each window of steps, and then the held-out loss."""
    command = Path(sys.executable).with_name("lt-tune"), model, "--data", train, "--validation", test, "-o", out
    settings = "--dp", "2", "--epochs", "1", "--batch-size", str(BATCH), "--seed", "0"
    subprocess.run([*command, *settings, *options], check=True, stdout=subprocess.DEVNULL, timeout=SECONDS)
    rows = list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))
    steps = [float(row["train_loss"]) for row in rows if row["train_loss"]]
    return [*(statistics.mean(steps[i : i + WINDOW]) for i in range(0, STEPS, WINDOW)), float(rows[-1]["valid_loss"])]


def main(model: str, train: str, test: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = Path(train).read_text().splitlines(keepends=True)
        (subset := Path(folder) / "train.jsonl").write_text("".join(lines[: STEPS * BATCH]))
        for index, (name, own) in enumerate(RUNS.items()):
            found = losses(model, subset, test, Path(folder) / str(index), (*own, *options))
            print(f"{name:16}", *(f"{loss:.5f}" for loss in found), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
