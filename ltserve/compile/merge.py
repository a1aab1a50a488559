"""`--merge`: a checkpoint with an adapter added into its matrices, as they are read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ltserve.compile import tensors
from ltserve.compile.lora_maths import merged
from ltserve.compile.vocabulary import HEAD_WEIGHT, read_vocabulary
from ltserve.host.files import digest
from ltserve.layers.slots import shard_factors
from ltserve.layers.weight import weights_of
from ltserve.models import program
from ltserve.models.checkpoint import overriding_config, set_store, store_of
from ltserve.models.language_model import LanguageModel
from ltserve.models.store import TensorStore
from ltserve.package.adapter import FILE_LIMITS, AdapterFiles, Factors
from ltserve.package.adapter_layouts import read_blocks
from ltserve.package.manifest import WeightPart
from ltserve.package.sources import ADAPTER_WEIGHTS, TOOL_TEMPLATE
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec
from ltserve.text import compatibility

LIMITS = FILE_LIMITS | {ADAPTER_WEIGHTS: 64 << 30}  # PEFT may save a large model's embedding and head three times


def apply(model: LanguageModel, spec: BuildSpec) -> LanguageModel:
    """Returns the model with `spec.merge` merged. It is built anew if its vocabulary is resized or its head untied."""
    if not spec.merge:
        return model
    store = MergedStore(model, Path(spec.merge), spec.allow_base_mismatch)
    if store.config != model.checkpoint.config:
        with overriding_config(store.config):
            rebuilt = program.load(spec)
        assert isinstance(rebuilt, program.Program)
        model = rebuilt.model
    set_store(model.checkpoint, store)
    return model


class MergedStore:
    def __init__(self, model: LanguageModel, folder: Path, any_base: bool) -> None:
        self.base: TensorStore = store_of(model.checkpoint)
        store, files = self.base, AdapterFiles.read(folder, LIMITS)
        if store.formats():
            raise LtserveError(
                f"{store.name} is already quantized, and merging would round it a second time; "
                "merge into the 16-bit model, or serve the adapter with --adapter"
            )
        config, variant, stored = files.open(model.peft_projections)
        self.vocabulary = vocabulary = read_vocabulary(model, config, variant, stored)
        config, factors, magnitudes = read_blocks(config, variant, stored, model.peft_projections)
        if not factors and not vocabulary.tables:
            raise LtserveError("the adapter matches no projection of this model")
        lora = files.checked(config, factors)
        if not any_base:
            lora.check_base(store.weights_digest)
            compatibility.check_adapter(files, store.name, store.files, may_add_tokens=bool(vocabulary.tables))
            if vocabulary.added > 0 and not files.tokenizer:
                raise LtserveError(
                    f"the adapter adds {vocabulary.added} tokens, and {folder} has no tokenizer that spells them; "
                    "save the tokenizer there, or pass --allow-base-mismatch if they are only padding"
                )
        if vocabulary.tables:  # a tied head's copy is about to be hidden, so it must be checked first
            tensors.check_names(store, (weight.spec for weight in weights_of(model)))
        self._factors = dict(_by_tensor(model, factors))
        self._magnitudes = dict(_magnitudes_by_tensor(model, magnitudes))

        self.name, self.config = store.name, vocabulary.config(model.checkpoint.config)
        self.files = compatibility.with_own_tokenizer(files, store.files) if vocabulary.tables else dict(store.files)
        if files.templates:  # the merged model has learnt the adapter's template
            self.files.pop(TOOL_TEMPLATE, None)
            self.files |= {name: text.encode() for name, text in files.templates.items()}
        if self.config != model.checkpoint.config:
            self.files["config.json"] = json.dumps(self.config, indent=2).encode()
        self.kv_dtype, self.calibration = store.kv_dtype, store.calibration
        self.origin = f"adapter {files.digest} merged into {store.origin}"
        self.weights_digest = digest(store.weights_digest, files.digest)
        self.formats, self.matrix, self.check_unchanged = store.formats, store.matrix, store.check_unchanged

    def names(self) -> list[str]:
        if not (tables := self.vocabulary.tables):
            return self.base.names()
        return list(dict.fromkeys([*(name for name in self.base.names() if name != HEAD_WEIGHT), *tables]))

    def changes(self, name: str) -> bool:
        return name in self._factors or name in self.vocabulary.tables

    def tensor(self, name: str) -> Tensor:
        if table := self.vocabulary.tables.get(name):
            return table.tensor(self.base)
        tensor = self.base.tensor(name)
        return merged(tensor, pair, self._magnitudes.get(name)) if (pair := self._factors.get(name)) else tensor


def _by_tensor(model: LanguageModel, factors: Mapping[str, Factors]) -> Iterator[tuple[str, Factors]]:
    """Splits each projection's factors among the tensors that it is made of."""
    for projection, parts in model.lora_targets.items():
        for pair in shard_factors([projection], factors).values():
            a = pair.a.reshape(projection.experts, pair.rank, -1)
            for i, (part, b) in enumerate(zip(parts, _split_rows(pair.b, parts), strict=True)):
                yield part.name, Factors(a[i * projection.experts // len(parts)], b, pair.scale)


def _magnitudes_by_tensor(
    model: LanguageModel, magnitudes: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Splits DoRA's magnitudes. Each belongs to a row of B, so they split as a B of rank one does."""
    as_factors = {
        name: Factors(np.ones((*values.shape[:-1], 1, 1), np.float32), values[..., None], 1)
        for name, values in magnitudes.items()
    }
    for projection, parts in model.lora_targets.items():
        for pair in shard_factors([projection], as_factors).values():
            # Latent attention holds its keys' up-projections transposed, so there the outputs are columns.
            transposed = projection.per_head and projection.per_head.transposed
            pieces = pair.a if transposed else _split_rows(pair.b, parts)
            yield from zip((part.name for part in parts), pieces, strict=True)


def _split_rows(b: np.ndarray, parts: Sequence[WeightPart]) -> list[np.ndarray]:
    return np.split(b.reshape(-1, b.shape[-1]), np.cumsum([part.shape[0] for part in parts[:-1]], dtype=int))
