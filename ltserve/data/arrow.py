"""Reads Parquet and Arrow files, and the folders and hub ids of Hugging Face's `datasets`, a few rows at a time.

The libraries are imported late, since they are large and a server rarely needs them.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from ltserve.spec.errors import LtserveError
from ltserve.spec.training import DataSource

_BATCH_ROWS = 64
_MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}  # the last is Arrow's stream form
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|md|parquet|arrow|feather|gz|xlsx?)$", re.IGNORECASE)


def format_of(magic: bytes) -> str | None:
    return next((name for start, name in _MAGIC.items() if magic.startswith(start)), None)


def is_dataset(folder: Path) -> bool:
    """Whether `datasets` saved the folder, or it is a copy of a hub dataset. Both keep their values' types."""
    return any(path.suffix in (".arrow", ".parquet") for path in folder.rglob("*"))


def file_rows(file: IO[bytes], limit: int) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import ipc, parquet

    magic = file.read(4)
    file.seek(0)
    try:
        if magic == b"PAR1":
            reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            _check_size(sum(group.total_byte_size for group in groups), limit)
            batches = reader.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from _rows(batches, reader.schema_arrow, limit)
        elif magic == b"ARRO":
            reader = ipc.open_file(file)
            yield from _rows(map(reader.get_batch, range(reader.num_record_batches)), reader.schema, limit)
        else:
            reader = ipc.open_stream(file)
            yield from _rows(reader, reader.schema, limit)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError, MemoryError) as error:
        raise LtserveError(f"it is damaged, or cut short: {str(error) or 'it gives an impossible size':.300}") from None


def dataset_rows(source: DataSource, limit: int) -> Iterator[dict[str, Any]]:
    """The rows of one split of a saved dataset, a folder of Parquet files, or a dataset on the hub."""
    path, split = Path(source.location), source.split or source.default_split
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.location) and not _FILE_NAME.search(path.name)
    if not path.is_dir() and (not is_hub_id or path.parent.exists()):
        raise LtserveError(f"{source.location} is not a file, a folder, or a hub dataset's id such as owner/name")
    import datasets

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            data = _saved_split(datasets.load_from_disk(str(path)), source, split)
        else:
            data = datasets.load_dataset(source.location, source.subset, split=split)
    except LtserveError:
        raise
    except Exception as error:  # the library's errors share no base class
        raise LtserveError(f"{source.location} cannot be loaded: {error.__cause__ or error!s:.500}") from None
    return _rows(data.with_format("arrow").iter(_BATCH_ROWS), data.features.arrow_schema, limit)


def _saved_split(data: Any, source: DataSource, split: str) -> Any:
    splits = list(data) if isinstance(data, dict) else []
    if source.subset or (split not in splits and (splits or source.split)):
        has = f"the splits {splits}" if splits else "no splits"
        raise LtserveError(f"it has {has} and no subsets, so {source.subset or split!r} cannot be chosen")
    return data[split] if splits else data


def _rows(batches: Iterable[Any], schema: Any, limit: int) -> Iterator[dict[str, Any]]:
    if repeated := [name for name in schema.names if schema.names.count(name) > 1]:
        raise LtserveError(f"it has two columns named {repeated[0]!r:.60}")
    classes, size = _class_names(schema), 0
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and a damaged one would crash the process
        _check_size(size := size + batch.nbytes, limit)
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            for row in batch.slice(first, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                yield row | {key: names.get(row[key]) for key, names in classes.items()}


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a class label as a number, and its names in the schema. A model should learn the names."""
    info = msgspec.json.decode((schema.metadata or {}).get(b"huggingface", b"{}"), type=_Metadata).info
    return {
        key: dict(enumerate(feature["names"]))
        for key, feature in info.features.items()
        if key in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


class _Info(msgspec.Struct, frozen=True):
    features: dict[str, Any] = {}


class _Metadata(msgspec.Struct, frozen=True):
    info: _Info = _Info()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LtserveError(f"when decompressed, it has over {limit} bytes, which is the limit")
