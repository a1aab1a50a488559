"""A family's table of renames and splits, which presents a checkpoint's tensors as our layers name them.

A split only selects experts and rows, so it applies to a quantized matrix's codes and scales alike, and can be undone.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from torch import Tensor

from ltserve.models.store import TensorStore
from ltserve.quant.formats import CODES, FORMATS, SCALES
from ltserve.spec.errors import LtserveError

_SCALE_ROWS = 128  # in block FP8


@dataclass(frozen=True)
class Rename:
    pattern: str
    replacement: str
    if_absent: bool = False  # only if no tensor has the new name


@dataclass(frozen=True)
class Skip:
    """Tensors that serving text does not need. A fully fine-tuned checkpoint gets a copy of those that are `kept`."""

    pattern: str
    kept: bool = False


@dataclass(frozen=True)
class Piece:
    """One of our tensors, as a part of a checkpoint's."""

    rows: slice = field(default_factory=lambda: slice(None))
    expert: int | None = None
    transposed: bool = False
    offset: float = 0  # added to each value
    convert: Callable[[Tensor], Tensor] | None = None  # any further change; such a piece cannot be written back


@dataclass(frozen=True)
class Split:
    """Makes `pieces` of a tensor. Each one's key replaces `pattern` in the tensor's name."""

    pattern: str
    pieces: Mapping[str, Piece]
    shape: tuple[int, ...] | None = None  # [experts, outputs, inputs] or a part of that, if the pieces depend on it
    transposed: bool | None = False  # whether it is stored as [inputs, outputs]; None if its shape must tell
    dequantized: bool = False  # whether the pieces cut across the scales' blocks, and so need the values


Rule = Rename | Skip | Split
_WHOLE = Split("$", {"": Piece()})


def split_rows(pattern: str, sizes: Mapping[str, int], *inputs: int, transposed: bool = False) -> Split:
    """Splits fused projections, whose rows follow each other."""
    end = 0
    pieces = {name: Piece(slice(end, end := end + size)) for name, size in sizes.items()}
    return Split(pattern, pieces, (end, *inputs), transposed)


def split_experts(
    pattern: str,
    parts: Iterable[str],
    shape: tuple[int, ...],
    *,
    transposed: bool | None = False,
    interleaved: bool = False,
) -> Split:
    """Splits stacked experts into `experts.N.{part}`. An expert's parts follow each other, or alternate by row."""
    parts = list(parts)
    size = shape[1] // len(parts)
    rows = [slice(i, None, len(parts)) if interleaved else slice(i * size, (i + 1) * size) for i in range(len(parts))]
    pieces = {f"experts.{e}.{part}": Piece(rows[i], e) for e in range(shape[0]) for i, part in enumerate(parts)}
    return Split(pattern, pieces, shape, transposed)


class MappedStore:
    """Applies rules to another store. Renames and skips act in order, until the first split that matches.

    Nothing is read until a name is asked for, because a memory plan has only the config.
    """

    def __init__(self, store: TensorStore) -> None:
        self.original, self.rules = store, list[Rule]()
        self.name, self.files, self.check_unchanged = store.name, store.files, store.check_unchanged
        self.kv_dtype, self.calibration = store.kv_dtype, store.calibration
        self.kept: list[str] = []  # the skipped tensors that a saved checkpoint keeps; `sources` lists them
        self._dequantized = lru_cache(1)(self._dequantize)

    @property
    def origin(self) -> str:
        return self.original.origin

    @property
    def weights_digest(self) -> str:
        return self.original.weights_digest

    @cached_property
    def sources(self) -> dict[str, str]:
        """Maps each of our tensors' names to that of the checkpoint's tensor that it comes from."""
        return {name: source for name, (source, _, _) in self._pieces.items()}

    def names(self) -> list[str]:
        suffixes = {name: FORMATS[format].suffixes for name, format in self._formats.items()}
        return [name + suffix for name in self._pieces for suffix in suffixes.get(name, [CODES])]

    def formats(self) -> dict[str, str]:
        return self._formats

    def tensor(self, name: str) -> Tensor:
        source, split, piece = self._pieces[name]
        quantized = source in self.original.formats()
        whole = self._dequantized(source, split.shape) if quantized else self.original.tensor(source)
        part = _select(_by_output(source, whole, split), piece)
        part = piece.convert(part) if piece.convert else part
        return part.float() + piece.offset if piece.offset else part

    def matrix(self, name: str) -> dict[str, Tensor]:
        source, split, piece = self._pieces[name]
        stored = self.original.matrix(source)
        if not split.shape:
            return stored
        in_blocks = self._formats[name] == "fp8-block"  # other formats always have a row for each output
        if in_blocks and _is_transposed(stored[CODES], split):
            stored = {suffix: tensor.mT for suffix, tensor in stored.items()}
        if stored[CODES].shape[:-1] != split.shape[:-1]:
            raise _wrong_shape(source, stored[CODES], split)
        stored = stored if piece.expert is None else {key: tensor[piece.expert] for key, tensor in stored.items()}
        cut = {suffix: tensor[piece.rows] if tensor.ndim == 2 else tensor for suffix, tensor in stored.items()}
        if in_blocks:
            start, stop, step = piece.rows.indices(len(stored[CODES]))
            if start % _SCALE_ROWS or step > 1:
                raise LtserveError(f"{source} has block FP8 scales that {name} shares with another projection")
            cut[SCALES] = stored[SCALES][start // _SCALE_ROWS : -(-stop // _SCALE_ROWS)]
        return {suffix: tensor.contiguous() for suffix, tensor in cut.items()}

    def undo(self, source: str, changed: Mapping[str, Tensor]) -> Tensor:
        """Returns the checkpoint's tensor `source` in float32, with the `changed` pieces written into it."""
        whole = self.original.tensor(source).float().clone()
        for name, values in changed.items():
            _, split, piece = self._pieces[name]
            _select(_by_output(source, whole, split), piece).copy_(values - piece.offset)
        return whole

    @cached_property
    def _pieces(self) -> dict[str, tuple[str, Split, Piece]]:
        scales = {
            name + end for name, format in self.original.formats().items() for end in FORMATS[format].suffixes if end
        }
        names = {source: source for source in self.original.names() if source not in scales}
        made: list[tuple[str, tuple[str, Split, Piece]]] = []
        for rule in *self.rules, _WHOLE:
            pattern, present = re.compile(rule.pattern), set(names.values())
            for source, name in [pair for pair in names.items() if pattern.search(pair[1])]:
                if isinstance(rule, Rename):
                    if not ((renamed := pattern.sub(rule.replacement, name, 1)) in present and rule.if_absent):
                        names[source] = renamed
                    continue
                del names[source]
                if isinstance(rule, Split):
                    made += ((pattern.sub(new, name, 1), (source, rule, piece)) for new, piece in rule.pieces.items())
                elif rule.kept:
                    self.kept.append(source)
        pieces: dict[str, tuple[str, Split, Piece]] = {}
        for name, place in made:
            if pieces.setdefault(name, place) is not place:
                raise LtserveError(f"the checkpoint has {name} twice: as {pieces[name][0]} and as {place[0]}")
        return pieces

    @cached_property
    def _formats(self) -> dict[str, str]:
        given, pieces = self.original.formats(), self._pieces.items()
        return {name: given[source] for name, (source, split, _) in pieces if source in given and not split.dequantized}

    def _dequantize(self, source: str, shape: tuple[int, ...]) -> Tensor:
        format, stored = FORMATS[self.original.formats()[source]], self.original.matrix(source)
        format.check(source, stored, shape)
        return format.decode(stored, shape)


def _is_transposed(tensor: Tensor, split: Split) -> bool:
    return tensor.ndim > 1 and (tensor.shape != split.shape if split.transposed is None else split.transposed)


def _by_output(source: str, tensor: Tensor, split: Split) -> Tensor:
    """Views a checkpoint's tensor with a row for each output, and checks that the pieces will cover it."""
    viewed = tensor.mT if _is_transposed(tensor, split) else tensor
    if split.shape and viewed.shape != split.shape:
        raise _wrong_shape(source, tensor, split)
    return viewed


def _select(tensor: Tensor, piece: Piece) -> Tensor:
    tensor = tensor if piece.expert is None else tensor[piece.expert]
    tensor = tensor[piece.rows] if tensor.ndim else tensor
    return tensor.T if piece.transposed else tensor


def _wrong_shape(source: str, tensor: Tensor, split: Split) -> LtserveError:
    shape = list(split.shape or ())
    needed = [*shape[:-2], *shape[:-3:-1]] if split.transposed else shape
    return LtserveError(f"the tensor {source} has shape {list(tensor.shape)}, and the model needs {needed}")
