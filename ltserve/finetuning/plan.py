"""All that a job will do, settled before it starts: its data, their order, and its recipe."""

import hashlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from itertools import chain, zip_longest

import msgspec
import numpy as np

from ltserve.data import dataset
from ltserve.data.dataset import CHUNK_TOKENS, DataRules, Dataset, Example
from ltserve.engine.engine import Engine
from ltserve.finetuning import packing, recipes
from ltserve.host.files import digest
from ltserve.package.adapter import FILE_LIMITS, AdapterFiles, TrainingRecord
from ltserve.package.lora_config import is_named
from ltserve.package.sources import ADAPTER_WEIGHTS
from ltserve.profiling.budget import JobSize, microbatch_extra_tokens
from ltserve.profiling.shape import ModelShape, adapter_floats
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import DataParallelism
from ltserve.spec.request import Adapter
from ltserve.spec.training import BeginJob, DataSource, GrpoSettings, Method, PackedSequence, Recipe, Settings
from ltserve.text.model import TextModel

TRAINING, VALIDATION = "the training file", "the validation file"
NO_IMAGES = (
    "the data has images, and this job cannot read them: that needs a CPU, a package that has its vision tower, "
    "and neither --full nor a distributed job"
)


class DataError(LtserveError):
    def __init__(self, message: str, title: str) -> None:
        super().__init__(message)
        self.param = "training_file" if title == TRAINING else "validation_file"


@dataclass(frozen=True)
class JobRequest:
    """What the user asked for."""

    training: DataSource
    validation: DataSource | None
    method: Method | None  # None follows the data
    settings: Settings
    seed: int
    began: datetime
    start: Adapter | None = None
    full: bool = False
    rewards: GrpoSettings | None = None
    templates: Mapping[str, str] = field(default_factory=dict)  # the starting adapter's, used in place of the base's


@dataclass(frozen=True)
class BaseModelInfo:
    """The model that a job starts from, and the ranks that hold it."""

    shape: ModelShape
    weights_digest: str
    calibration: str | None
    files: Mapping[str, bytes]
    parallelism: DataParallelism = field(default_factory=DataParallelism)

    @classmethod
    def of(cls, engine: Engine, parallelism: DataParallelism | None = None) -> "BaseModelInfo":
        manifest, shape = engine.manifest, ModelShape.of(engine.manifest, engine.native)
        return cls(shape, manifest.weights_digest, manifest.calibration, engine.files, parallelism or DataParallelism())


@dataclass(frozen=True)
class JobData:
    training: Dataset
    validation: Dataset | None
    template: str | None  # the chat template that made the examples
    is_split: bool = False  # whether the validation set was taken from the training file

    @classmethod
    def read(
        cls, request: JobRequest, text: TextModel, context: int, stop: threading.Event, accepted: Recipe | None = None
    ) -> "JobData":
        """Reads and checks the files. A job whose recipe was `accepted` earlier gets the examples that it had then."""
        settings = request.settings
        recipes.check_validation(settings, has_file=bool(request.validation))
        labeller = text.labeller(request.began, context, request.templates)
        length = accepted.max_length if accepted else recipes.max_length(settings, context)
        truncate, chunk_length = bool(accepted or settings.max_length), settings.max_length or CHUNK_TOKENS
        lenient = DataRules(length, truncate, True, True, chunk_length, settings.columns)  # validation teaches nothing
        strict = replace(
            lenient, allow_empty_answers=bool(settings.allow_empty_answers), allow_unfinished_answers=False
        )

        def read(source: DataSource, title: str, method: Method | None, rules: DataRules) -> Dataset:
            try:
                return dataset.read(source, title, labeller, method, rules, stop)
            except LtserveError as error:
                raise DataError(str(error), title) from None

        training = read(request.training, TRAINING, request.method, lenient if accepted else strict)
        validation = read(request.validation, VALIDATION, training.method, lenient) if request.validation else None
        if settings.validation_split:
            training, validation = training.split(settings.validation_split)
        template = labeller.template.source if labeller.template else None
        return cls(training, validation, template, bool(settings.validation_split))

    def longest(self, rewards: GrpoSettings) -> int:
        """The length of the longest GRPO prompt together with its sample."""
        longest = max(int(data.statistics["longest"].max()) for data in (self.training, self.validation) if data)
        return min(self.training.max_length, longest + rewards.max_tokens)

    def notes(self) -> Iterator[tuple[bool, str]]:
        """Messages about the data, each with whether it is a warning."""
        for title, data in (TRAINING, self.training), (VALIDATION, self.validation):
            if data and self.is_split and title == VALIDATION:
                yield False, f"The validation set, from the same data, has {data.summary()}"
            elif data:
                yield False, f"{title.capitalize()} is {data.file}"
                yield False, f"{'The training set' if self.is_split else title.capitalize()} has {data.summary()}"
                yield from ((True, f"In {title}, {warning}") for warning in data.warnings())
        if self.validation and (seen := self.validation.overlap(self.training)):
            yield True, f"The prompts of {seen} validation examples are also trained on, which flatters their score"


class JobPlan:
    def __init__(
        self, request: JobRequest, data: JobData, base_model: BaseModelInfo, max_rank: int, recipe: Recipe | None = None
    ) -> None:
        """A resumed job passes its `recipe`, which stays as it was even if "auto" now means something else."""
        self.data, self.began, self.base_model, model = data, request.began, base_model, base_model.shape
        start = AdapterFiles.of(request.start).decode(model.projections) if request.start else None
        training, held_out = data.training.examples, data.validation.examples if data.validation else []
        if (rank := start.rank if start else recipe.rank if recipe else 0) > max_rank:
            raise LtserveError(f"the adapter's rank is {rank}, over the {max_rank} that fit; raise --max-lora-rank")
        lora_config = recipes.lora_config(
            request.settings, model.projections, start.config if start else None, max_rank, full=request.full
        )
        targets = list((recipe or lora_config).target_modules or [])
        adapted = [p for p in model.projections if (p.name in start.factors if start else is_named(p, targets))]
        self.recipe: Recipe = recipe or recipes.resolve(
            request.settings,
            data.training.method,
            request.seed,
            lora_config,
            examples=len(training),
            width=model.hidden_size,
            length=data.training.max_length,
            aux_loss_weight=recipes.router_aux_loss_coef(
                request.settings, model.projections if request.full else adapted, base_model.files
            ),
            full=request.full,
            rewards=request.rewards,
        )
        self._per_epoch = math.ceil(len(training) / self.recipe.batch_size)
        self.steps = self.recipe.n_epochs * self._per_epoch
        self._extra_tokens = microbatch_extra_tokens(model, base_model.parallelism, request.full)
        self._packing = self._extra_tokens, model.long_rope_after
        max_tokens = max(packing.most_tokens(split, *self._packing) for split in (training, held_out) if split)
        if request.rewards:
            longest = data.longest(request.rewards)
            max_tokens = self._extra_tokens + longest + model.long_rope_after * (longest > model.long_rope_after)
        self.begin = BeginJob(self.recipe, request.start, None, max_tokens, request.settings.gradient_checkpointing)
        floats = start.size if start else adapter_floats(adapted, self.recipe.rank)
        if not request.full and 4 * floats > (limit := FILE_LIMITS[ADAPTER_WEIGHTS]):
            raise LtserveError(
                f"the adapter would have {4 * floats} bytes, and could not be loaded, as the limit is {limit}; "
                "lower its rank, or name fewer target_modules"
            )
        self.job = JobSize.of(self.begin, floats, base_model.parallelism)
        self.record = TrainingRecord(
            base_name=model.name,
            base_digest=base_model.weights_digest,
            data_sha256=data.training.file.sha256,
            validation_sha256=data.validation.file.sha256 if data.validation else None,
            started_from=request.start.digest if request.start else None,
            settings=_described(self.recipe) | {"quant": model.quant, "kv_dtype": model.kv_dtype},
            steps=self.steps,
        )
        # The identity covers the tokens, since another template or tokenizer makes other examples of the same file.
        tokens, self.has_images = hashlib.sha256(), False
        for sequence in (sequence for example in chain(training, held_out) for sequence in example):
            tokens.update(b"%d %d " % (len(sequence.tokens), len(sequence.label_positions)))
            tokens.update(sequence.tokens + sequence.label_positions)
            tokens.update(b"".join(image.file.digest for image in sequence.images))
            self.has_images |= bool(sequence.images)
        if self.has_images and (request.full or not model.tower):
            raise LtserveError(NO_IMAGES)
        if self.has_images and request.start:
            AdapterFiles.of(request.start).check_leaves_tower()
        # The first release's default is hashed, so that its jobs resume. The tokens tell whether anything was cut.
        length = request.settings.max_length or min(self.recipe.max_length, 4096)
        settings = self.record.settings | {"max_length": length}
        settled = msgspec.structs.replace(self.record, base_name="", settings=settings)
        self.identity = digest(msgspec.json.encode(settled), tokens.digest(), base_model.calibration or "")

    def chosen(self, step: int) -> list[int]:
        """The indices of the examples in `step`, which counts from 1."""
        (epoch, index), size = divmod(step - 1, self._per_epoch), self.recipe.batch_size
        order = _shuffled(len(self.data.training.examples), self.recipe.seed, epoch)
        return [*map(int, order[index * size : (index + 1) * size])]

    def batch(self, step: int) -> list[Example]:
        return [self.data.training.examples[i] for i in self.chosen(step)]

    def microbatches(self, examples: Sequence[Example]) -> Iterator[list[PackedSequence]]:
        """Yields a microbatch for each data-parallel rank in turn. A rank that has run out gets empty ones."""
        shares = packing.shares(examples, self.base_model.parallelism.dp)
        ranks = (packing.microbatches(share, *self._packing) for share in shares)
        return chain.from_iterable(zip_longest(*ranks, fillvalue=list[PackedSequence]()))

    def denominator(self, examples: Sequence[Example]) -> int:
        """The count that a loss is averaged over: the labels, or in DPO the pairs."""
        if self.recipe.method == "dpo":
            return len(examples)
        return sum(len(sequence.label_positions) for example in examples for sequence in example)


def _described(recipe: Recipe) -> dict[str, object]:
    """The recipe as an adapter's record shows it, without the settings that do not apply."""
    unused = recipes.ADAPTER_SETTINGS if recipe.full else ("full",)
    settings = msgspec.to_builtins(msgspec.convert(msgspec.to_builtins(recipe), Recipe))  # as if stored: 0 is 0.0
    rewards = settings.pop("rewards") or {}
    return {name: value for name, value in (settings | rewards).items() if name not in unused}


@lru_cache(1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """Shuffles by a hash, which no library upgrade can change under a job that is being resumed."""
    hashes = (hashlib.sha256(b"%d %d %d" % (seed, epoch, i)).digest() for i in range(count))
    return np.fromiter(hashes, "S16", count).argsort(kind="stable")
