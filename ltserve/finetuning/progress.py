"""How far a job has come, as kept in its folder."""

import csv
import io
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from ltserve.host.files import write_file
from ltserve.spec.errors import LtserveError

FORMAT = 1
"""The format version of this file, and of the state file that goes with it."""

NAME = "progress.json"
_LOSS_COLUMNS = "train_loss", "train_accuracy", "valid_loss", "valid_accuracy"
_REWARD_COLUMNS = "train_reward", "valid_reward", "ratio_error"


class Step(Struct, frozen=True, array_like=True):
    number: int
    loss: float
    accuracy: float  # of the labels' tokens or, in DPO, of the preferences; in GRPO, the mean reward
    learning_rate: float
    gradient_norm: float
    tokens: int
    seconds: float
    ratio_error: float = 0  # in GRPO, how far an importance ratio was from one before the step's first update


class Validation(Struct, frozen=True):
    step: int
    loss: float  # in GRPO, the reward negated
    accuracy: float


class Progress(Struct):
    identity: str  # the plan's digest
    began: datetime  # what the chat template sees as today
    steps: list[Step] = []
    validations: list[Validation] = []
    checkpoints: list[int] = []
    format: int = FORMAT

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (path := folder / NAME).exists():
            return None
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict[str, object])
            if (version := fields.get("format")) != FORMAT:
                raise LtserveError(f"{path} has format {version!r:.20}, and this release reads {FORMAT}")
            return msgspec.convert(fields, cls)
        except ValueError as error:
            raise LtserveError(f"{path} is damaged: {error}") from None

    def save(self, folder: Path) -> None:
        write_file(folder / NAME, msgspec.json.encode(self))

    @property
    def step(self) -> int:
        return len(self.steps)

    @property
    def tokens(self) -> int:
        return sum(step.tokens for step in self.steps)

    def validation(self, step: int) -> Validation | None:
        return next((validation for validation in self.validations if validation.step == step), None)

    def best(self) -> int:
        """The checkpoint with the least validation loss, the earliest of equals."""
        return min((result.loss, step) for step in self.checkpoints if (result := self.validation(step)))[1]

    def table(self, *, rewarded: bool = False) -> bytes:
        """CSV, with a row for each step. Step 0 has only the validation before training."""
        score = "reward" if rewarded else "accuracy"
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for step in self.steps:
            rows[step.number] |= {
                "train_loss": step.loss,
                f"train_{score}": step.accuracy,
                "ratio_error": step.ratio_error,
            }
            rows[step.number] |= {"learning_rate": step.learning_rate, "gradient_norm": step.gradient_norm}
        for validation in self.validations:
            rows[validation.step] |= {"valid_loss": validation.loss, f"valid_{score}": validation.accuracy}
        columns = ["step", *(_REWARD_COLUMNS if rewarded else _LOSS_COLUMNS), "learning_rate", "gradient_norm"]
        writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows({"step": number, **rows[number]} for number in sorted(rows))
        return text.getvalue().encode()
