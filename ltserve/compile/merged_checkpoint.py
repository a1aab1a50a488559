"""`--export`: a merged model as a checkpoint folder for transformers, laid out like the one that it came from."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltserve import text
from ltserve.compile import sixteen_bit, tensors
from ltserve.compile.merge import LIMITS, MergedStore
from ltserve.compile.progress import stage
from ltserve.compile.tower_merge import MergedTower
from ltserve.compile.vocabulary import HEAD_WEIGHT, embedding_module
from ltserve.host.files import atomic_folder, write_file, write_files
from ltserve.layers import Embedding
from ltserve.layers.weight import weights_of
from ltserve.models import program, saving
from ltserve.models.checkpoint import FolderStore
from ltserve.models.converted import ConvertedStore
from ltserve.models.language_model import Encoder, LanguageModel
from ltserve.models.mapped import MappedStore
from ltserve.models.vision import families
from ltserve.package import sources
from ltserve.package.adapter import AdapterFiles
from ltserve.package.reader import Package, open_any
from ltserve.package.templates import find_templates
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec, ExportJob
from ltserve.text.defaults import GenerationDefaults
from ltserve.text.files import read_json, read_model_config
from ltserve.text.tokenizer import Tokenizer, tokenizer_for_export

SHARD_BYTES = 5 * 10**9
_DTYPES = {None: torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_SENTENCEPIECE = "tokenizer.model"  # llama.cpp's converter needs it for some families
_COPIED = ["video_preprocessor_config.json", "LICENSE"]


class _Entry(NamedTuple):
    """A tensor of the new checkpoint, which is not computed until it is written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


def run(job: ExportJob) -> str:
    spec, dtype = job.spec, _DTYPES[job.spec.quant]
    assert spec.merge
    with stage("Reading the model and the adapter"):
        model = _load(spec)
        table = saving.table_of(model.checkpoint, "--export")
        store = MergedStore(model, Path(spec.merge), spec.allow_base_mismatch)
        _check_base(model, store)
        entries = _entries(model, table, store, dtype)
        entries |= _tower_entries(model, Path(spec.merge), entries)
        files = _text_files(store, table, dtype, _vocab_size(model) + store.vocabulary.added)
        matrices = [part.name for each in weights_of(model) if each.spec.layout == "packed" for part in each.spec.parts]
        if dtype == torch.float16 and (reason := sixteen_bit.f16_range_error(store, matrices)):
            raise LtserveError(f"--quant f16 cannot hold {store.name}: {reason}; leave it out")
    with stage("Writing the checkpoint") as show, atomic_folder(Path(job.output)) as folder:
        _write_weights(folder, entries, show)
        write_files(folder, files)
        store.check_unchanged()
    return job.output


def _load(spec: BuildSpec) -> LanguageModel:
    is_other = sources.kind_of(spec) == "package" and not isinstance(open_any(Path(spec.model)), Package)
    loaded = None if is_other else program.load(spec)
    if not isinstance(loaded, program.Program) or isinstance(loaded.model, Encoder):
        raise LtserveError(f"--export needs a language model, and {spec.model} is not one")
    return loaded.model


def _check_base(model: LanguageModel, store: MergedStore) -> None:
    """Refuses what compiling would: a tensor that is missing, unused or misshapen."""
    specs = [weight.spec for weight in weights_of(model) if weight.spec.layout != "plain"]
    tensors.check_names(store.base, specs)
    for part in (part for spec in specs for part in spec.parts):
        tensors.checked_tensor(store.base, part)


def _vocab_size(model: LanguageModel) -> int:
    return next((layer.vocab_size for layer in model.embed.modules() if isinstance(layer, Embedding)), 2**31)


def _entries(
    model: LanguageModel, table: ConvertedStore | MappedStore | None, store: MergedStore, dtype: torch.dtype
) -> dict[str, _Entry]:
    """Lists the tensors under the source's names. One that the adapter does not change is copied from the source."""
    names = {part.name for each in weights_of(model) if each.spec.layout != "plain" for part in each.spec.parts}
    original, vocabulary = table.original if table else store.base, store.vocabulary
    if isinstance(table, ConvertedStore) and (vocabulary.added or vocabulary.untied):
        raise LtserveError("the adapter resizes or unties the embedding, which cannot be undone through `convert`")

    def restored(source: str, changed: list[str]) -> Tensor:
        if not changed:
            return original.tensor(source)
        return table.undo(source, {name: store.tensor(name) for name in changed}) if table else store.tensor(source)

    entries = {}
    for source, made in saving.by_source(table, names).items():
        old, read = original.tensor(source), partial(restored, source, list(filter(store.changes, made)))
        shape = tuple(old.shape)
        if made and made[0] in vocabulary.tables and not isinstance(table, ConvertedStore):
            shape, read = (vocabulary.size, *shape[1:]), partial(store.tensor, made[0])
            if vocabulary.untied:
                entries[_head_beside(source)] = _Entry(shape, dtype, partial(store.tensor, HEAD_WEIGHT))
                if source in entries:  # the source kept the head of the two that were tied
                    source = f"{embedding_module(model, made[0])}.weight"
        # Vectors in float32, such as a router's bias or a recurrent layer's decay, need that precision.
        kept = not old.is_floating_point() or (old.ndim < 2 and dtype != torch.float32)
        entries[source] = _Entry(shape, old.dtype if kept else dtype, read)
    return entries


def _tower_entries(model: LanguageModel, adapter: Path, entries: dict[str, _Entry]) -> dict[str, _Entry]:
    """The vision tower's tensors that the adapter changes."""
    if not AdapterFiles.read(adapter, LIMITS).tower_factors():
        return {}
    tower, table = families.build_tower(model) or (None, None)
    if not tower or not isinstance(table, MappedStore):
        raise LtserveError("the adapter changes the vision tower, and that needs a checkpoint whose images we can read")
    store = MergedTower(table, tower, adapter)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        return store.tensor(name).reshape(shape)  # a convolution has been flattened

    changed = ((name, source, entries[source]) for name, source in table.sources.items() if store.changes(name))
    return {source: entry._replace(read=partial(read, name, entry.shape)) for name, source, entry in changed}


def _head_beside(embedding: str) -> str:
    """Multimodal checkpoints in transformers 4's layout have the head inside the text model."""
    return f"language_model.{HEAD_WEIGHT}" if embedding.startswith("language_model.") else HEAD_WEIGHT


def _write_weights(folder: Path, entries: dict[str, _Entry], show: Callable[[str], None]) -> None:
    sizes = {name: entry.dtype.itemsize * math.prod(entry.shape) for name, entry in entries.items()}
    shards: list[list[str]] = [[]]
    total = filled = written = 0
    for name, size in sizes.items():
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        total, filled = total + size, filled + size

    def computed(names: list[str]) -> Iterator[Tensor]:
        nonlocal written
        for name in names:
            tensor = entries[name].read().to(entries[name].dtype)
            # A scalar may be infinite: Gemma 4's towers keep their clipping bounds as tensors.
            if tensor.ndim and tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise LtserveError(f"the tensor {name} would hold NaN or infinite values")
            yield tensor
            written += sizes[name]
            show(f"{written / total:.0%}, at {name}")

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else sources.WEIGHTS
        names.sort(key=lambda name: -entries[name].dtype.itemsize)  # so that every tensor is aligned
        shapes, dtypes = {name: entries[name].shape for name in names}, {name: entries[name].dtype for name in names}
        saving.write_floats(folder / file, shapes, computed(names), {"format": "pt"}, dtypes)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_file(folder / sources.SHARD_INDEX, _json({"metadata": {"total_size": total}, "weight_map": weight_map}))


def _text_files(
    store: MergedStore, table: ConvertedStore | MappedStore | None, dtype: torch.dtype, vocab_size: int
) -> dict[str, bytes]:
    text.check(store.files, vocab_size)
    # The template is only in its own file: llama.cpp would prefer an old one in the tokenizer's config.
    files = tokenizer_for_export(store.files) | {
        name: each.encode() for name, each in find_templates(store.files).items()
    }
    files["config.json"] = _json(_with_dtype(store.config, str(dtype).removeprefix("torch.")))
    files["generation_config.json"] = _json(_generation_config(store.files, vocab_size))
    if isinstance(source := table.original if table else store.base, FolderStore):
        same_tokens = store.files["tokenizer.json"] == source.files["tokenizer.json"]
        files |= source.other_files([*_COPIED, *[_SENTENCEPIECE] * same_tokens])
    return files


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads a model in its config's type, so the old one would round the adapter away again."""

    def updated(level: dict[str, Any]) -> dict[str, Any]:
        inner = {key: updated(value) for key, value in level.items() if isinstance(value, dict)}
        return level | inner | dict.fromkeys(level.keys() & {"dtype", "torch_dtype"}, dtype)

    return updated(config) | {"dtype": dtype}


def _generation_config(files: dict[str, bytes], vocab_size: int) -> dict[str, Any]:
    """Returns the source's, with every token that ends a reply here: transformers reads those from this file alone."""
    model = read_model_config(files, dict[str, Any])
    settings = {name: model[name] for name in ("bos_token_id", "pad_token_id") if model.get(name) is not None}
    settings |= read_json(files, "generation_config.json", dict[str, Any])
    settings.pop("_from_model_config", None)
    ends = sorted(GenerationDefaults.load(files, Tokenizer(files), vocab_size).eos_ids)
    return settings | ({"eos_token_id": ends[0] if len(ends) == 1 else ends} if ends else {})


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
