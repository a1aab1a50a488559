"""What an adapter does to the embedding and the head: the two tables that have a row for each token.

PEFT wraps each of the two on its own. So where the base ties them, they stay tied only if both change alike.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltserve.compile.lora_maths import merged
from ltserve.layers import Embedding, Linear
from ltserve.models.language_model import LanguageModel
from ltserve.models.store import TensorStore
from ltserve.package.adapter_tensors import AdapterTensors, Factors
from ltserve.package.lora_config import LoraConfig, Variant
from ltserve.package.sources import ADAPTER, TEXT_MODELS
from ltserve.spec.errors import LtserveError

HEAD = "lm_head"
HEAD_WEIGHT = f"{HEAD}.weight"
_ROWS = "token_adapter.trainable_tokens_delta"  # the new rows themselves, in spite of the name
# Where PEFT saves the matrix under each of its wrappers. It does so after a resize, and for LoRA on a table.
_WRAPPED = "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight"


class _Tokens(NamedTuple):
    """Trainable tokens: rows that replace those of a table."""

    ids: list[int]
    rows: np.ndarray


@dataclass(frozen=True, eq=False)
class Table:
    """One table's changes, which apply in the order of the fields."""

    source: str  # the base's tensor
    weight: np.ndarray | None = None  # replaces it
    tokens: _Tokens | None = None
    factors: Factors | None = None
    magnitude: np.ndarray | None = None  # DoRA's, as a row for the embedding and as a column for the head

    @property
    def arrays(self) -> list[Any]:
        factors = (self.factors.a, self.factors.b, self.factors.scale) if self.factors else [None] * 3
        return [self.weight, *(self.tokens or [None] * 2), *factors, self.magnitude]

    @property
    def changed(self) -> bool:
        return any(array is not None for array in self.arrays)

    def size(self, base_size: int) -> int:
        if self.weight is not None:
            return len(self.weight)
        return max(base_size, max(self.tokens.ids) + 1 if self.tokens else 0)

    def tensor(self, store: TensorStore) -> Tensor:
        table = store.tensor(self.source) if self.weight is None else torch.tensor(self.weight)
        if self.tokens:
            table = torch.nn.functional.pad(table.float(), (0, 0, 0, self.size(len(table)) - len(table)))
            table = table.index_copy(0, torch.tensor(self.tokens.ids), torch.tensor(self.tokens.rows))
        return merged(table, self.factors, self.magnitude) if self.factors else table


@dataclass(frozen=True)
class Vocabulary:
    """The embedding and the head of a merged model."""

    tables: dict[str, Table]  # by tensor name; empty if the adapter leaves both alone
    added: int = 0  # rows, which is negative if the adapter cut padding off
    size: int = 0
    untied: bool = False  # whether the base ties them and the merged model cannot

    def config(self, base: dict[str, Any]) -> dict[str, Any]:
        """Returns the merged model's `config.json`."""
        config = copy.deepcopy(base)
        text_config = config.get("text_config") or config
        for level in config, text_config:
            if self.added and (level is text_config or "vocab_size" in level):
                level["vocab_size"] = self.size
            if self.untied:  # `tie_embedding` is LFM2's name for it
                level |= dict.fromkeys(["tie_word_embeddings", *level.keys() & {"tie_embedding"}], False)
        return config


def read_vocabulary(model: LanguageModel, config: LoraConfig, variant: Variant, tensors: AdapterTensors) -> Vocabulary:
    """Takes the tensors of the embedding and the head out of `tensors`."""
    embedding = next((layer for layer in model.embed.modules() if isinstance(layer, Embedding)), None)
    head = next((layer for layer in model.head.modules() if isinstance(layer, Linear)), None)
    if not embedding or not head:  # a model.py with tables of its own, so the adapter's tensors for them are refused
        return Vocabulary({})
    names = embedding.weight.spec.parts[0].name, head.weight.spec.parts[0].name
    tied, module = names[0] == names[1], embedding_module(model, names[0])
    reader = _Reader(config, variant, tensors, embedding.width)
    reader.check_settings(module, HEAD)

    bases = [reader.base(module), reader.base(HEAD)]
    if tied:  # loading either one overwrites both
        bases = [other if own is None else own for own, other in zip(bases, reversed(bases), strict=True)]
    first, second = reader.table(names[0], module, bases[0]), reader.table(names[1], HEAD, bases[1])
    if tied and variant.ensure_weight_tying and reader.is_copied(module):
        tensors.discard(f"{HEAD}.modules_to_save.weight")
        second = replace(second, weight=first.weight)
    if tied and not second.tokens:
        second = replace(second, tokens=first.tokens)
    first = reader.with_lora(first, module, embedding.vocab_size, is_embedding=True)
    second = reader.with_lora(second, HEAD, embedding.vocab_size, tied=tied and bool(variant.ensure_weight_tying))
    reader.check_tokens_read({module: first, HEAD: second})
    if not first.changed and not second.changed:
        return Vocabulary({})

    _check_scale_was_applied(model, variant, first)
    size = _common_size({module: first, HEAD: second}, embedding.vocab_size)
    untied = tied and not all(map(np.array_equal, first.arrays, second.arrays))
    tables = {names[0]: first} | ({HEAD_WEIGHT if tied else names[1]: second} if untied or not tied else {})
    return Vocabulary(tables, size - embedding.vocab_size, size, untied)


def embedding_module(model: LanguageModel, tensor: str) -> str:
    """Returns transformers' name for the embedding, whose tensor we call `tensor`."""
    for prefix in TEXT_MODELS:
        if any(projection.name.startswith(prefix) for projection in model.projections):
            return f"{prefix}embed_tokens"
    others = {"gpt2": "transformer.wte", "nemotron_h": "model.embeddings"}
    return others.get(str(model.checkpoint.config.get("model_type")), tensor.removesuffix(".weight"))


@dataclass(frozen=True)
class _Reader:
    config: LoraConfig
    variant: Variant
    tensors: AdapterTensors
    width: int

    def check_settings(self, *modules: str) -> None:
        listed = self.variant.trainable_token_indices
        settings = {
            "modules_to_save": self.variant.modules_to_save or [],
            "trainable_token_indices": list(listed) if isinstance(listed, dict) else [],
        }
        for setting, entries in settings.items():
            for entry in entries:
                if not any(_same_module(entry, module) for module in modules):
                    raise LtserveError(
                        f"{ADAPTER} has {entry!r:.60} in {setting}, which is supported only for "
                        f"{' and '.join(modules)}; merge this adapter into its base with PEFT, and serve that"
                    )

    def is_copied(self, module: str) -> bool:
        """Whether the adapter trained a whole copy of the module."""
        return any(_same_module(entry, module) for entry in self.variant.modules_to_save or [])

    def base(self, module: str) -> np.ndarray | None:
        """Returns the base's matrix as it was in training, if the adapter saved it."""
        copied = self.is_copied(module) or (module == HEAD and f"{HEAD}.original_module.weight" in self.tensors)
        names = (f"{module}.{end}" for end in (*_WRAPPED, *["weight"] * (not copied)))
        return next((self._matrix(name) for name in names if name in self.tensors), None)

    def table(self, source: str, module: str, base: np.ndarray | None) -> Table:
        weight = base
        if self.is_copied(module) or f"{module}.weight" in self.tensors:
            weight = self._matrix(f"{module}.weight")
            self.tensors.discard(f"{module}.modules_to_save.weight")  # the same again
        # A tied head has the embedding's tokens, and saves them or not.
        if not (ids := self._token_ids(module)) or f"{module}.{_ROWS}" not in self.tensors:
            return Table(source, weight)
        return Table(source, weight, _Tokens(ids, self.tensors.take(f"{module}.{_ROWS}", len(ids), self.width)))

    def with_lora(
        self, table: Table, module: str, base_size: int, *, is_embedding: bool = False, tied: bool = False
    ) -> Table:
        ends = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        names = [f"{module}.{end}" for end in ends]
        if not any(name in self.tensors for name in names) or not (tied or self.config.targets_module(module)):
            return table
        rank, size = self.config.rank(module), table.size(base_size)
        if is_embedding:  # its inputs are the tokens, so its factors are transposed
            b, a = self.tensors.take(names[0], rank, size).T, self.tensors.take(names[1], self.width, rank).T
        else:
            a, b = self.tensors.take(names[0], rank, self.width), self.tensors.take(names[1], size, rank)
        table = replace(table, factors=Factors(a, b, self.config.scale(module)))
        if not self.variant.use_dora:
            return table
        magnitude = self.tensors.take(f"{module}.lora_magnitude_vector", self.width if is_embedding else size)
        return replace(table, magnitude=magnitude[None] if is_embedding else magnitude[:, None])

    def check_tokens_read(self, tables: dict[str, Table]) -> None:
        for module, table in tables.items():
            if (ids := self._listed_ids(module)) and (not table.tokens or table.tokens.ids != ids):
                self.tensors.take(f"{module}.{_ROWS}")  # raises, since it is absent

    def _listed_ids(self, module: str) -> list[int]:
        listed = self.variant.trainable_token_indices or {}
        if isinstance(listed, list):
            return [] if module == HEAD else listed
        return next((ids for entry, ids in listed.items() if _same_module(entry, module)), [])

    def _token_ids(self, module: str) -> list[int]:
        listed = self.variant.trainable_token_indices or []
        ids = self._listed_ids(module) or (listed if isinstance(listed, list) else next(iter(listed.values())))
        if len(set(ids)) < len(ids):
            raise LtserveError(f"{ADAPTER} has a token twice in trainable_token_indices")
        return ids

    def _matrix(self, name: str) -> np.ndarray:
        rows = self.tensors.shape(name)[:1] if name in self.tensors else []
        return self.tensors.take(name, *rows, self.width)


def _same_module(entry: str, module: str) -> bool:
    """Compares only the last names, since releases of transformers have moved the embedding."""
    return entry.rpartition(".")[2] == module.rpartition(".")[2]


def _common_size(tables: dict[str, Table], base_size: int) -> int:
    """Returns the size of the vocabulary, having checked that the adapter gives both tables every row of it."""
    size = max(table.size(base_size) for table in tables.values())
    for module, table in tables.items():
        ids = table.tokens.ids if table.tokens else []
        whole = base_size if table.weight is None else len(table.weight)
        if whole + sum(whole <= token < size for token in ids) != size or max(ids, default=0) >= size:
            raise LtserveError(
                f"the adapter was trained with a resized vocabulary, and lacks rows of {module} from {whole} on; "
                "save it with save_embedding_layers=True"
            )
    return size


def _check_scale_was_applied(model: LanguageModel, variant: Variant, embedding: Table) -> None:
    """Gemma 3 scales inside its embedding module, and PEFT before 0.18 left its own part of the output unscaled."""
    gemma3 = str(model.checkpoint.config.get("model_type")).startswith("gemma3")
    if gemma3 and not variant.peft_version and (embedding.factors or embedding.tokens):
        raise LtserveError(
            "a PEFT before 0.18 saved this adapter, and left Gemma 3's scale out of its changes to the embedding, "
            "so merging them would give another model; train it with 0.18 or later"
        )
