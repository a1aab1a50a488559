"""How far a job has come, as kept in its folder."""

import csv
import io
from datetime import datetime
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from ltserve.host.files import atomic_write
from ltserve.spec.errors import LtserveError

FORMAT = 1
"""The format version of this file, and of the state file that goes with it."""

NAME = "progress.json"


class Step(Struct, frozen=True, array_like=True):
    number: int
    loss: float
    accuracy: float  # of the labels' tokens or, in DPO, of the preferences; in GRPO, the mean reward
    learning_rate: float
    gradient_norm: float
    tokens: int
    seconds: float
    drift: float = 0  # in GRPO, how far an importance ratio was from one before the step's first update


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
        with atomic_write(folder / NAME) as file:
            file.write(msgspec.json.encode(self))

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
        return min((found.loss, step) for step in self.checkpoints if (found := self.validation(step)))[1]

    def table(self, *, rewarded: bool = False) -> bytes:
        """CSV, with a row for each step. Step 0 has only the validation before training."""
        text, validations = io.StringIO(), {validation.step: validation for validation in self.validations}
        writer = csv.writer(text, lineterminator="\n")
        if rewarded:
            rewards = {step: validation.accuracy for step, validation in validations.items()}
            writer.writerow(["step", "train_reward", "valid_reward", "ratio_error", "learning_rate", "gradient_norm"])
            writer.writerows([[0, None, rewards[0], None, None, None]] if rewards else [])
            for each in self.steps:
                figures = each.accuracy, rewards.get(each.number), each.drift, each.learning_rate, each.gradient_norm
                writer.writerow([each.number, *figures])
            return text.getvalue().encode()
        writer.writerow(
            ["step", "train_loss", "train_accuracy", "valid_loss", "valid_accuracy", "learning_rate", "gradient_norm"]
        )
        if found := validations.get(0):
            writer.writerow([0, None, None, found.loss, found.accuracy, None, None])
        for step in self.steps:
            valid = (found.loss, found.accuracy) if (found := validations.get(step.number)) else (None, None)
            writer.writerow([step.number, step.loss, step.accuracy, *valid, step.learning_rate, step.gradient_norm])
        return text.getvalue().encode()
