"""The loss plot."""

from pathlib import Path

from matplotlib.figure import Figure

from ltserve.host.files import atomic_write
from ltserve.jobs.progress import Progress


def plot(progress: Progress, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([step.number for step in progress.steps], [step.loss for step in progress.steps], lw=1, label="training")
    if progress.validations:
        axes.plot(
            *zip(*((found.step, found.loss) for found in progress.validations), strict=True), "o-", label="validation"
        )
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)
