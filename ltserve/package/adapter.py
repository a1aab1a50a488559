"""LoRA adapters in PEFT's format. Every tensor is used, or the adapter is refused."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from ltserve.host.files import digest, write_files
from ltserve.package.adapter_layouts import read_blocks
from ltserve.package.adapter_tensors import PEFT_PREFIX, AdapterTensors, module_names, vision_tensors
from ltserve.package.adapter_tensors import Factors as Factors
from ltserve.package.lora_config import LoraConfig, Variant
from ltserve.package.manifest import Projection
from ltserve.package.sources import ADAPTER, ADAPTER_WEIGHTS, TEMPLATE, TOOL_TEMPLATE
from ltserve.package.templates import TEMPLATE_SOURCES, find_templates
from ltserve.spec.errors import LtserveError, format_names
from ltserve.spec.request import Adapter

RECORD_FORMAT = 1
_RECORD_KEY = "ltserve"  # the only one in the metadata: safetensors writes several in a random order
# The modules that transformers' models have for the embedding and the head, which slots cannot change.
_VOCABULARY = re.compile(r"(^|\.)(embed_tokens|embeddings|wte|lm_head)\.")
STORED_FILES = ADAPTER, ADAPTER_WEIGHTS, TEMPLATE, TOOL_TEMPLATE
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)
FILE_LIMITS = {ADAPTER: 1 << 20, ADAPTER_WEIGHTS: 4 << 30}
FILE_LIMITS |= dict.fromkeys(TEMPLATE_SOURCES, 1 << 20) | dict.fromkeys(TOKENIZER_FILES, 256 << 20)


class TrainingRecord(msgspec.Struct, frozen=True):
    """Where an adapter of ours came from. It is kept in the weights' file, so that it travels with them."""

    base_name: str
    base_digest: str
    data_sha256: str
    validation_sha256: str | None
    started_from: str | None  # an adapter's digest
    settings: dict[str, Any]
    steps: int
    format: int = RECORD_FORMAT
    tensors_digest: str | None = None  # detects a file that has its full length but is still being copied


@dataclass(frozen=True)
class Lora:
    config: LoraConfig
    factors: dict[str, Factors]  # by projection
    record: TrainingRecord | None = None

    @classmethod
    def fresh(cls, config: LoraConfig, projections: Sequence[Projection], seed: int) -> Self:
        """Initializes an adapter as PEFT does, with a uniform A and a zero B, so that it changes nothing yet."""
        random, factors = np.random.default_rng(seed % 2**64), {}
        for projection in filter(config.targets, projections):
            name, bound = projection.name, 1 / math.sqrt(projection.inputs)
            stack, rank = [projection.experts] * (projection.kind == "experts"), config.rank(name)
            a = random.uniform(-bound, bound, (*stack, rank, projection.inputs)).astype(np.float32)
            factors[name] = Factors(a, np.zeros((*stack, projection.outputs, rank), np.float32), config.scale(name))
        return cls(config, factors)

    @property
    def rank(self) -> int:
        return max(pair.rank for pair in self.factors.values())

    @property
    def size(self) -> int:
        return sum(pair.a.size + pair.b.size for pair in self.factors.values())

    def check_base(self, base_digest: str) -> None:
        if self.record and self.record.base_digest != base_digest:
            raise LtserveError(base_mismatch_message(self.record.base_digest, base_digest))


def base_mismatch_message(theirs: str, ours: str) -> str:
    return (
        f"the adapter belongs to another base model, whose digest is {theirs:.12} where this one's is {ours:.12}; "
        "train it again, or pass --allow-base-mismatch"
    )


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter's files, read once, so that the bytes that are checked are those used even if the folder changes."""

    config: bytes
    weights: bytes
    templates: Mapping[str, str] = field(default_factory=dict)  # its own chat templates, by file name
    tokenizer: Mapping[str, bytes] = field(default_factory=dict)  # to compare with the base's, or to merge; not stored

    @classmethod
    def read(cls, folder: Path, limits: Mapping[str, int] = FILE_LIMITS) -> Self:
        if not (folder / ADAPTER_WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
            raise LtserveError(f"{folder} has only adapter_model.bin, a pickle, which we do not load; use safetensors")
        for name in ADAPTER, ADAPTER_WEIGHTS:
            if not (folder / name).is_file():
                raise LtserveError(f"{folder} is not a PEFT adapter: it has no {name}")
        files = {}
        for name, limit in limits.items():
            if (path := folder / name).is_file():
                if (size := path.stat().st_size) > limit:
                    raise LtserveError(f"{path} has {size} bytes; the limit is {limit}")
                files[name] = path.read_bytes()
        tokenizer = {name: files[name] for name in TOKENIZER_FILES if name in files}
        return cls(files[ADAPTER], files[ADAPTER_WEIGHTS], find_templates(files), tokenizer)

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        files = cls.read(Path(adapter.folder))
        if files.digest != adapter.digest:
            raise LtserveError(f"the adapter in {adapter.folder} has changed on disk; load it again")
        return files

    @classmethod
    def intact(cls, adapter: Adapter) -> Self | None:
        """Returns the adapter's files, or None if they are damaged or missing."""
        with suppress(LtserveError, OSError):
            return cls.of(adapter)
        return None

    @classmethod
    def encode(cls, lora: Lora) -> Self:
        assert lora.record
        tensors: dict[str, np.ndarray] = {}
        stored = module_names({name: pair.b.ndim == 3 for name, pair in lora.factors.items()})
        for module, pair in zip(stored, lora.factors.values(), strict=True):
            names = (f"{PEFT_PREFIX}{module}.lora_{factor}.weight" for factor in "AB")
            a = pair.a.reshape(-1, pair.a.shape[-1])
            b = pair.b if pair.b.ndim == 2 else pair.b.transpose(1, 2, 0).reshape(-1, len(a))
            tensors |= dict(zip(names, map(np.ascontiguousarray, (a, b)), strict=True))
        record = msgspec.structs.replace(lora.record, tensors_digest=_digest_of(lora.factors))
        metadata = {_RECORD_KEY: msgspec.json.encode(record).decode()}
        return cls(lora.config.encode(lora.record.base_name), safetensors.numpy.save(tensors, metadata))

    @cached_property
    def digest(self) -> str:
        return digest(self.config, self.weights, *chain.from_iterable(sorted(self.templates.items())))

    @property
    def digest_without_templates(self) -> str:
        return digest(self.config, self.weights)

    @property
    def contents(self) -> dict[str, bytes]:
        """The files to store, by name. The config comes last, so a new folder is an adapter only once complete."""
        templates = {name: text.encode() for name, text in self.templates.items()}
        return templates | {ADAPTER_WEIGHTS: self.weights, ADAPTER: self.config}

    def write(self, folder: Path) -> None:
        write_files(folder, self.contents)

    def decode(self, projections: Sequence[Projection]) -> Lora:
        """Returns the adapter as a slot holds it, or refuses one that only `--merge` can apply."""
        config, variant, tensors = self.open(projections)
        tables = list(filter(_VOCABULARY.search, tensors.names()))
        if reason := variant.merge_only or (tables and f"changes the embedding or the head ({format_names(tables)})"):
            raise LtserveError(
                f"the adapter {reason}, so it cannot be served or trained as a LoRA; "
                "merge it into the model with --merge, which lt-compile and lt-serve both take"
            )
        config, factors, _ = read_blocks(config, variant, tensors, projections)
        if not factors:
            raise LtserveError("the adapter matches no projection of this model")
        return self.checked(config, factors)

    def open(self, projections: Sequence[Projection]) -> tuple[LoraConfig, Variant, AdapterTensors]:
        # Only gpt-oss's experts have rows to reorder, and only they are stored transposed.
        config = LoraConfig.decode(self.config, experts_transposed=any(each.rows for each in projections))
        return config, Variant.decode(self.config), AdapterTensors(self.weights, [each.name for each in projections])

    def tower_factors(self) -> dict[str, Factors]:
        """The factors for a vision tower and its projector, by module. Only `--merge` can apply them."""
        left, factors = vision_tensors(self.weights), {}
        for module in [name.removesuffix(".lora_A.weight") for name in left if name.endswith(".lora_A.weight")]:
            if f"{module}.lora_B.weight" in left:
                a, b = (left.pop(f"{module}.lora_{factor}.weight") for factor in "AB")  # a convolution's have 4 axes
                scale = LoraConfig.decode(self.config).scale(module)
                factors[module] = Factors(a.reshape(len(a), -1), b.reshape(len(b), -1), scale)
        if left:
            raise LtserveError(
                f"the adapter changes the vision tower by more than plain LoRA ({format_names(left)}); "
                "merge it into its base with PEFT, or add --text-only"
            )
        return factors

    def check_leaves_tower(self) -> None:
        if changed := vision_tensors(self.weights):
            raise LtserveError(
                f"the adapter changes the vision tower ({format_names(changed)}), which all adapters share; "
                "merge it into the model with --merge"
            )

    def checked(self, config: LoraConfig, factors: dict[str, Factors]) -> Lora:
        """Returns the adapter with these factors, having compared them with its record's checksum."""
        if (record := self.record) and record.tensors_digest != _digest_of(factors):
            raise LtserveError(
                f"the tensors in {ADAPTER_WEIGHTS} are not those that were trained: it is damaged, or half copied. "
                f"If you have changed them, save them without the metadata key {_RECORD_KEY!r}"
            )
        return Lora(config, factors, record)

    @cached_property
    def record(self) -> TrainingRecord | None:
        header = msgspec.json.decode(self.weights[8 : 8 + int.from_bytes(self.weights[:8], "little")])
        if (text := (header.get("__metadata__") or {}).get(_RECORD_KEY)) is None:
            return None
        try:
            fields = msgspec.json.decode(text, type=dict[str, Any])
            if (version := fields.get("format")) != RECORD_FORMAT:
                raise LtserveError(
                    f"the adapter's record has format {version!r:.20}, not {RECORD_FORMAT}; upgrade ltserve"
                )
            return msgspec.convert(fields, TrainingRecord)
        except (ValueError, RecursionError) as error:
            raise LtserveError(f"the record in {ADAPTER_WEIGHTS} is damaged: {error}") from None


def _digest_of(factors: dict[str, Factors]) -> str:
    return digest(*(digest(factors[name].a.tobytes(), factors[name].b.tobytes()) for name in sorted(factors)))
