"""A checkpoint's config, text files and tensors, from a folder, the hub or a package."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ltserve.host.files import digest
from ltserve.models.converted import Convert, ConvertedStore
from ltserve.models.mapped import MappedStore, Rule
from ltserve.models.quantized import QuantizedView
from ltserve.models.store import TensorStore
from ltserve.package import sources
from ltserve.package.manifest import tensor_member
from ltserve.package.reader import Package
from ltserve.quant.formats import FORMATS
from ltserve.quant.schemes import find_quantization, read_quantization
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec

MAX_TEXT_BYTES = 256 << 20  # the largest tokenizers are some 35 MB
_REOPEN_BYTES = 128 << 20  # what has been read of a shard stays resident until it is closed
_MODELOPT = "hf_quant_config.json"


class Checkpoint:
    """A hub id or a folder, in the layout that transformers saves. `config` is its `config.json`.

    `convert(name, tensor)` maps each of its tensors to a dict of tensors, under the names that the layers were given.
    """

    def __init__(
        self, source: str | os.PathLike[str], *, revision: str | None = None, convert: Convert | None = None
    ) -> None:
        self._store: TensorStore = _override.get() or FolderStore(BuildSpec(os.fspath(source), revision))
        self.config = _config_override.get() or _json_object("config.json", self._store.files["config.json"])
        self._converts = convert is not None  # whether a package of it holds tensors that transformers cannot read
        if convert and not isinstance(self._store, PackageStore):  # a package holds them converted
            self._store = ConvertedStore(self._store, convert)


def map_tensors(checkpoint: Checkpoint, rules: Iterable[Rule], *, transformers_reads: bool = False) -> None:
    """Adds to the checkpoint's table of rules. `transformers_reads` says that it can load the mapped tensors too."""
    checkpoint._converts |= not transformers_reads
    if isinstance(store := checkpoint._store, PackageStore):
        return
    checkpoint._store = mapped = store if isinstance(store, MappedStore) else MappedStore(store)
    mapped.rules += rules


def store_of(checkpoint: Checkpoint) -> TensorStore:
    return checkpoint._store


def set_store(checkpoint: Checkpoint, store: TensorStore) -> None:
    checkpoint._store = store


_override: ContextVar[TensorStore | None] = ContextVar("store_override", default=None)
_config_override: ContextVar[dict[str, Any] | None] = ContextVar("config_override", default=None)


@contextmanager
def overriding_store(store: TensorStore) -> Iterator[None]:
    """Makes every `Checkpoint` read `store`, since the source that a package's `model.py` names may be gone."""
    token = _override.set(store)
    try:
        yield
    finally:
        _override.reset(token)


@contextmanager
def overriding_config(config: dict[str, Any]) -> Iterator[None]:
    """Gives every `Checkpoint` this config, to build a model of another shape. The caller then sets its store."""
    token = _config_override.set(config)
    try:
        yield
    finally:
        _config_override.reset(token)


class FolderStore:
    """Reads a folder or a hub repository. Weights are fetched lazily, so an unsupported model is refused first."""

    kv_dtype = "auto"
    calibration: str | None = None

    def __init__(self, spec: BuildSpec) -> None:
        self._commit: str | None = None
        self._last_shard: dict[str, Any] = {}
        self._bytes_read = 0  # from that shard, since it was opened
        kind = sources.kind_of(spec)
        if kind == "hub":
            self.name, self._commit = spec.model, sources.hub_commit(spec.model, spec.revision)
            self._folder = sources.hub_folder(self.name, self._commit, [*sources.TEXT_FILES, sources.ADAPTER])
        elif kind == "folder":
            self._folder = Path(spec.model).resolve()
            self.name = self._folder.name
        else:
            raise LtserveError(f"{spec.model} is a file; a checkpoint is a folder or a hub id")
        self.files = {name: self._text(name) for name in sources.TEXT_FILES if (self._folder / name).is_file()}
        if (self._folder / sources.ADAPTER).exists():
            raise LtserveError(
                f"{spec.model} has an {sources.ADAPTER}, and its adapter would be ignored; "
                "merge it into the weights, or move it away"
            )
        if any(self._folder.glob("*.gguf")) and not any(self._folder.glob("*.safetensors")):
            raise sources.gguf_error(spec.model)
        if "config.json" not in self.files:
            raise LtserveError(f"{spec.model} is not a checkpoint: it has no config.json")
        settings = {
            name: _json_object(name, self.files[name]) for name in ("config.json", _MODELOPT) if name in self.files
        }
        self.quantization = read_quantization(find_quantization(settings["config.json"]), settings.get(_MODELOPT))

    @cached_property
    def origin(self) -> str:
        return f"{self.name}@{self._commit or sources.folder_digest(self._folder)}"

    @cached_property
    def weights_digest(self) -> str:
        def values(name: str) -> str:
            tensor = self.tensor(name)
            # Always bfloat16, whatever the package's format: stored adapters are bound to this digest, and a copy saved
            # as float32 must keep it.
            tensor = tensor.bfloat16() if tensor.is_floating_point() else tensor
            return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()

        return digest(*(f"{name} {values(name)}" for name in sorted(self._shards)))

    def check_unchanged(self) -> None:
        if not self._commit and not self.origin.endswith(sources.folder_digest(self._folder)):
            raise LtserveError(f"{self._folder} changed while it was being read; try again once it is saved")

    def other_files(self, names: list[str]) -> dict[str, bytes]:
        """Reads those of these small files that the checkpoint has."""
        self._fetch(names)
        return {name: self._text(name) for name in names if (self._folder / name).is_file()}

    def names(self) -> list[str]:
        return self._quantized.names if self._quantized else list(self._shards)

    def formats(self) -> dict[str, str]:
        return self._quantized.formats if self._quantized else {}

    def matrix(self, name: str) -> dict[str, Tensor]:
        assert self._quantized
        return self._quantized.matrix(name)

    def tensor(self, name: str) -> Tensor:
        with self._open(self._shards[name]) as shard:
            tensor: Tensor = shard.get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor

    @cached_property
    def _quantized(self) -> QuantizedView | None:
        if not self.quantization:
            return None
        dtypes: dict[str, str] = {}
        for file in dict.fromkeys(self._shards.values()):
            with self._open(file) as shard:
                dtypes |= {name: shard.get_slice(name).get_dtype() for name in shard.keys()}  # noqa: SIM118
        return QuantizedView(self.quantization, dtypes, self.tensor)

    @cached_property
    def _shards(self) -> dict[str, str]:
        """Maps each tensor to its file. It reads the files' headers, so a tensor that the index omits is still seen."""
        self._fetch([sources.WEIGHTS, sources.SHARD_INDEX])
        if (self._folder / sources.WEIGHTS).exists():  # as in transformers, it wins over an index left beside it
            files = [sources.WEIGHTS]
        elif (self._folder / sources.SHARD_INDEX).exists():
            index = _json_object(sources.SHARD_INDEX, self._text(sources.SHARD_INDEX)).get("weight_map")
            if not isinstance(index, dict) or not all(_is_shard_name(file) for file in index.values()):
                raise LtserveError(f"{sources.SHARD_INDEX} needs a weight_map that names .safetensors files beside it")
            files = sorted(set(index.values()))
            self._fetch(files)
        else:
            raise LtserveError(
                f"{self.name} has neither {sources.WEIGHTS} nor {sources.SHARD_INDEX}; "
                "weights in .bin or .pt files are pickles, which we do not load"
            )
        shards: dict[str, str] = {}
        for file in files:
            with self._open(file) as shard:
                for name in shard.keys():  # noqa: SIM118 - not a dict
                    if shards.setdefault(name, file) != file:
                        raise LtserveError(f"the tensor {name} is in both {shards[name]} and {file}")
        return shards

    def _fetch(self, names: list[str]) -> None:
        if self._commit:
            sources.hub_folder(self.name, self._commit, names)

    def _text(self, name: str) -> bytes:
        path = self._folder / name
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise LtserveError(f"{path} is over the limit of {MAX_TEXT_BYTES} bytes")
        return path.read_bytes()

    @contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        """Keeps the last shard open, since a mixture's header is slow to parse and has thousands of tensors."""
        try:
            if file not in self._last_shard or self._bytes_read > _REOPEN_BYTES:
                self._last_shard, self._bytes_read = {file: safetensors.safe_open(self._folder / file, "pt")}, 0
            yield self._last_shard[file]
        except (safetensors.SafetensorError, OSError) as error:
            raise LtserveError(f"cannot read {self._folder / file}: {error}") from None


class PackageStore:
    def __init__(self, package: Package, *, of_tower: bool = False) -> None:
        self._package, manifest = package, package.manifest
        self._tensors = manifest.tower_tensors if of_tower else manifest.tensors
        matrices = manifest.tower_matrices if of_tower else manifest.matrices
        self.name, self.origin = package.manifest.name, package.manifest.origin
        self.files, self.weights_digest = package.text_files(), package.manifest.weights_digest
        self.kv_dtype, self.calibration = package.manifest.kv_dtype, package.manifest.calibration
        self.sixteen_bit_format = package.manifest.sixteen_bit_format
        self._formats = {name: matrix.dtype for name, matrix in matrices.items()}
        if unknown := set(self._formats.values()) - FORMATS.keys():
            raise LtserveError(f"{package.name} has weights in the format {min(unknown)!r}; upgrade ltserve")

    def tower(self) -> "PackageStore":
        """The store of the vision tower's tensors. It is empty if there is none."""
        return PackageStore(self._package, of_tower=True)

    def formats(self) -> dict[str, str]:
        return self._formats

    def matrix(self, name: str) -> dict[str, Tensor]:
        return {suffix: self.tensor(name + suffix) for suffix in FORMATS[self._formats[name]].suffixes}

    def check_unchanged(self) -> None:
        """Does nothing, because every read is verified against its checksum."""

    def names(self) -> list[str]:
        return list(self._tensors)

    def tensor(self, name: str) -> Tensor:
        return safetensors.torch.load(self._package.read(tensor_member(name)))[name]


def _is_shard_name(file: object) -> bool:
    return isinstance(file, str) and Path(file).name == file and file.endswith(".safetensors")


def _json_object(name: str, data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
        json.dumps(value, ensure_ascii=False).encode()  # Python accepts half a surrogate pair, which is no text
    except (ValueError, RecursionError) as error:
        raise LtserveError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LtserveError(f"{name} must hold a JSON object, not a {type(value).__name__}")
    return value
