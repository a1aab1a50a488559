"""All that a job will do, settled before it starts: its data, their order, and its recipe."""

import hashlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import msgspec

from ltserve.engine.engine import Engine
from ltserve.host.files import digest
from ltserve.jobs import packing, recipes
from ltserve.package.adapter import AdapterFiles, Record
from ltserve.package.lora_config import is_named
from ltserve.profiling.budget import Job
from ltserve.profiling.shape import adapter_floats
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Adapter
from ltserve.spec.training import Begin, Method, Recipe, Row, Settings
from ltserve.text import dataset
from ltserve.text.dataset import Dataset, Example
from ltserve.text.model import TextModel

TRAINING, VALIDATION = "the training file", "the validation file"


class DataFault(LtserveError):
    def __init__(self, message: str, title: str) -> None:
        super().__init__(message)
        self.param = "training_file" if title == TRAINING else "validation_file"


@dataclass(frozen=True)
class Brief:
    """What the user asked for."""

    training: Path
    validation: Path | None
    method: Method | None  # None follows the data
    settings: Settings
    seed: int
    began: datetime
    start: Adapter | None = None


@dataclass(frozen=True)
class Data:
    training: Dataset
    validation: Dataset | None

    @classmethod
    def read(cls, brief: Brief, text: TextModel, context: int, stop: threading.Event) -> "Data":
        if brief.settings.early_stopping_patience and not brief.validation:
            raise LtserveError("early stopping needs a validation file")
        labeller, length = text.labeller(brief.began), recipes.max_length(brief.settings, context)

        def read(path: Path, title: str, method: Method | None) -> Dataset:
            try:
                return dataset.read(path, title, labeller, method, length, stop)
            except LtserveError as error:
                raise DataFault(str(error), title) from None

        training = read(brief.training, TRAINING, brief.method)
        return cls(training, read(brief.validation, VALIDATION, training.method) if brief.validation else None)

    def notes(self) -> Iterator[tuple[bool, str]]:
        """Each with whether it is a warning."""
        for title, data in (TRAINING, self.training), (VALIDATION, self.validation):
            if data:
                yield False, f"{title.capitalize()} has {data.summary()}"
                yield from ((True, f"In {title}, {warning}") for warning in data.warnings())


class Plan:
    def __init__(self, brief: Brief, data: Data, engine: Engine, max_rank: int, recipe: Recipe | None = None) -> None:
        """A `recipe` that was settled earlier stays, whatever "auto" means by now."""
        self.data, self.began, manifest, native = data, brief.began, engine.manifest, engine.native
        start = AdapterFiles.of(brief.start).decode(native.projections) if brief.start else None
        training, held_out = data.training.examples, data.validation.examples if data.validation else []
        assert data.training.method
        if (rank := start.rank if start else recipe.rank if recipe else 0) > max_rank:
            raise LtserveError(f"the adapter's rank is {rank}, over the {max_rank} of --max-lora-rank")
        shape = recipes.shape(brief.settings, native.projections, start.config if start else None, max_rank)
        targets = list((recipe or shape).target_modules or [])
        adapted = [p for p in native.projections if (p.name in start.factors if start else is_named(p, targets))]
        self.recipe: Recipe = recipe or recipes.resolve(
            brief.settings,
            data.training.method,
            brief.seed,
            shape,
            examples=len(training),
            width=native.width,
            length=data.training.max_length,
            balance=recipes.balance(brief.settings, adapted, engine.files),
        )
        self._per_epoch = math.ceil(len(training) / self.recipe.batch_size)
        self.steps = self.recipe.n_epochs * self._per_epoch
        self._company = native.max_tokens
        most = max(packing.most_tokens(examples, self._company) for examples in (training, held_out) if examples)
        self.begin = Begin(self.recipe, brief.start, None, most, brief.settings.gradient_checkpointing)
        self.job = Job.of(self.begin, start.size if start else adapter_floats(adapted, self.recipe.rank))
        self.record = Record(
            base_name=manifest.name,
            base_digest=manifest.weights_digest,
            data_sha256=data.training.sha256,
            validation_sha256=data.validation.sha256 if data.validation else None,
            started_from=brief.start.digest if brief.start else None,
            settings=msgspec.to_builtins(self.recipe) | {"quant": manifest.quant, "kv_dtype": manifest.kv_dtype},
            steps=self.steps,
        )
        # The tokens too, since another template or tokenizer makes other examples of the same file.
        tokens = hashlib.sha256()
        for sequence in (sequence for example in training + held_out for sequence in example):
            tokens.update(b"%d %d " % (len(sequence.tokens), len(sequence.labels)))
            tokens.update(sequence.tokens + sequence.labels)
        settled = msgspec.structs.replace(self.record, base_name="")
        self.identity = digest(msgspec.json.encode(settled), tokens.digest(), manifest.calibration or "")

    def batch(self, step: int) -> list[Example]:
        """Of `step`, from 1."""
        (epoch, index), examples, size = (
            divmod(step - 1, self._per_epoch),
            self.data.training.examples,
            self.recipe.batch_size,
        )
        return [
            examples[i] for i in _shuffled(len(examples), self.recipe.seed, epoch)[index * size : (index + 1) * size]
        ]

    def packs(self, examples: list[Example]) -> Iterator[list[Row]]:
        return packing.packs(examples, self._company)

    def units(self, examples: list[Example]) -> int:
        """What a loss is averaged over: all the labels, however they fall into examples and packs, or the pairs."""
        if self.recipe.method == "dpo":
            return len(examples)
        return sum(len(sequence.labels) for example in examples for sequence in example)


@lru_cache(1)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    """By a hash, which no library's next version can change under a job that is being resumed."""
    return sorted(range(count), key=lambda i: hashlib.sha256(b"%d %d %d" % (seed, epoch, i)).digest())
