"""All that a job will do, settled before it starts: its data, their order, and its recipe."""

import hashlib
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from itertools import chain, zip_longest
from pathlib import Path

import msgspec

from ltserve.engine.engine import Engine
from ltserve.host.files import digest
from ltserve.jobs import packing, recipes
from ltserve.package.adapter import AdapterFiles, Record
from ltserve.package.lora_config import is_named
from ltserve.profiling.budget import Job, pack_company
from ltserve.profiling.shape import Shape, adapter_floats
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import Spread
from ltserve.spec.request import Adapter
from ltserve.spec.training import Begin, Method, Recipe, Rewards, Row, Settings
from ltserve.text import dataset
from ltserve.text.dataset import Dataset, Example, Rules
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
    full: bool = False
    rewards: Rewards | None = None
    templates: Mapping[str, str] = field(default_factory=dict)  # of the adapter to start from, in place of the base's


@dataclass(frozen=True)
class Basis:
    """The model that a job starts from, and the ranks that hold it."""

    shape: Shape
    weights_digest: str
    calibration: str | None
    files: Mapping[str, bytes]
    spread: Spread = field(default_factory=Spread)

    @classmethod
    def of(cls, engine: Engine) -> "Basis":
        manifest = engine.manifest
        return cls(Shape.of(manifest, engine.native), manifest.weights_digest, manifest.calibration, engine.files)


@dataclass(frozen=True)
class Data:
    training: Dataset
    validation: Dataset | None
    template: str | None  # the chat template that made the examples

    @classmethod
    def read(
        cls, brief: Brief, text: TextModel, context: int, stop: threading.Event, accepted: Recipe | None = None
    ) -> "Data":
        """A job that was `accepted` earlier goes on with the examples that it had then."""
        settings = brief.settings
        if settings.early_stopping_patience and not brief.validation:
            raise LtserveError("early stopping needs a validation file")
        labeller = text.labeller(brief.began, context, brief.templates)
        length = accepted.max_length if accepted else recipes.max_length(settings, context)
        lenient = Rules(length, bool(accepted or settings.max_length), True, True)  # validation teaches nothing
        rules = lenient if accepted else Rules(length, lenient.cut, bool(settings.allow_empty_answers))

        def read(path: Path, title: str, method: Method | None, rules: Rules) -> Dataset:
            try:
                return dataset.read(path, title, labeller, method, rules, stop)
            except LtserveError as error:
                raise DataFault(str(error), title) from None

        training = read(brief.training, TRAINING, brief.method, rules)
        validation = read(brief.validation, VALIDATION, training.method, lenient) if brief.validation else None
        return cls(training, validation, labeller.template.source if labeller.template else None)

    def longest(self, rewards: Rewards) -> int:
        """Of the prompts, with its sample."""
        prompts = (each for data in (self.training, self.validation) if data for (each,) in data.examples)
        return min(self.training.max_length, max(len(prompt.tokens) for prompt in prompts) + rewards.max_tokens)

    def notes(self) -> Iterator[tuple[bool, str]]:
        """Each with whether it is a warning."""
        for title, data in (TRAINING, self.training), (VALIDATION, self.validation):
            if data:
                yield False, f"{title.capitalize()} has {data.summary()}"
                yield from ((True, f"In {title}, {warning}") for warning in data.warnings())


class Plan:
    def __init__(self, brief: Brief, data: Data, basis: Basis, max_rank: int, recipe: Recipe | None = None) -> None:
        """A `recipe` that was settled earlier stays, whatever "auto" means by now."""
        self.data, self.began, self.basis, model = data, brief.began, basis, basis.shape
        start = AdapterFiles.of(brief.start).decode(model.projections) if brief.start else None
        training, held_out = data.training.examples, data.validation.examples if data.validation else []
        assert data.training.method
        if (rank := start.rank if start else recipe.rank if recipe else 0) > max_rank:
            raise LtserveError(f"the adapter's rank is {rank}, over the {max_rank} of --max-lora-rank")
        shape = recipes.shape(
            brief.settings, model.projections, start.config if start else None, max_rank, full=brief.full
        )
        targets = list((recipe or shape).target_modules or [])
        adapted = [p for p in model.projections if (p.name in start.factors if start else is_named(p, targets))]
        self.recipe: Recipe = recipe or recipes.resolve(
            brief.settings,
            data.training.method,
            brief.seed,
            shape,
            examples=len(training),
            width=model.width,
            length=data.training.max_length,
            balance=recipes.balance(brief.settings, model.projections if brief.full else adapted, basis.files),
            full=brief.full,
            rewards=brief.rewards,
        )
        self._per_epoch = math.ceil(len(training) / self.recipe.batch_size)
        self.steps = self.recipe.n_epochs * self._per_epoch
        self._company = pack_company(model, basis.spread, brief.full)
        most = max(packing.most_tokens(examples, self._company) for examples in (training, held_out) if examples)
        if brief.rewards:
            most = self._company + data.longest(brief.rewards)
        self.begin = Begin(self.recipe, brief.start, None, most, brief.settings.gradient_checkpointing)
        self.job = Job.of(self.begin, start.size if start else adapter_floats(adapted, self.recipe.rank), basis.spread)
        self.record = Record(
            base_name=model.name,
            base_digest=basis.weights_digest,
            data_sha256=data.training.sha256,
            validation_sha256=data.validation.sha256 if data.validation else None,
            started_from=brief.start.digest if brief.start else None,
            settings=_described(self.recipe) | {"quant": model.quant, "kv_dtype": model.kv_dtype},
            steps=self.steps,
        )
        # The tokens too, since another template or tokenizer makes other examples of the same file.
        tokens = hashlib.sha256()
        for sequence in (sequence for example in training + held_out for sequence in example):
            tokens.update(b"%d %d " % (len(sequence.tokens), len(sequence.labels)))
            tokens.update(sequence.tokens + sequence.labels)
        # Stored progress knows an automatic max_length by this value. The tokens tell whether anything was cut.
        length = brief.settings.max_length or min(self.recipe.max_length, 4096)
        settings = self.record.settings | {"max_length": length}
        settled = msgspec.structs.replace(self.record, base_name="", settings=settings)
        self.identity = digest(msgspec.json.encode(settled), tokens.digest(), basis.calibration or "")

    def chosen(self, step: int) -> list[int]:
        """The examples of `step`, from 1."""
        (epoch, index), size = divmod(step - 1, self._per_epoch), self.recipe.batch_size
        return _shuffled(len(self.data.training.examples), self.recipe.seed, epoch)[index * size : (index + 1) * size]

    def batch(self, step: int) -> list[Example]:
        return [self.data.training.examples[i] for i in self.chosen(step)]

    def packs(self, examples: list[Example]) -> Iterator[list[Row]]:
        """One for each lane in turn. A lane that has run out gets empty ones."""
        lanes = (packing.packs(share, self._company) for share in packing.shares(examples, self.basis.spread.dp))
        return chain.from_iterable(zip_longest(*lanes, fillvalue=list[Row]()))

    def units(self, examples: list[Example]) -> int:
        """What a loss is averaged over: all the labels, however they fall into examples and packs, or the pairs."""
        if self.recipe.method == "dpo":
            return len(examples)
        return sum(len(sequence.labels) for example in examples for sequence in example)


def _described(recipe: Recipe) -> dict[str, object]:
    """Without what does not apply to it."""
    unused = recipes.ADAPTER_SETTINGS if recipe.full else ("full",)
    settings = msgspec.to_builtins(msgspec.convert(msgspec.to_builtins(recipe), Recipe))  # as if stored: 0 is 0.0
    rewards = settings.pop("rewards") or {}
    return {name: value for name, value in (settings | rewards).items() if name not in unused}


@lru_cache(1)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    """By a hash, which no library's next version can change under a job that is being resumed."""
    return sorted(range(count), key=lambda i: hashlib.sha256(b"%d %d %d" % (seed, epoch, i)).digest())
