"""A checkpoint under the names and shapes that our layers read."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from ltserve.spec.errors import LtserveError

if TYPE_CHECKING:
    from ltserve.models.checkpoint import Store

Convert = Callable[[str, Tensor], Mapping[str, Tensor]]


class ConvertedStore:
    """Converts again at each read, so the model never has to fit in memory."""

    def __init__(self, store: "Store", convert: Convert) -> None:
        if store.formats():
            raise LtserveError(f"{store.name} is quantized, and its tensors cannot be converted; start from 16 bits")
        self._store, self._convert = store, convert
        self.name, self.files, self.origin = store.name, store.files, store.origin
        self.kv_dtype, self.calibration = store.kv_dtype, store.calibration
        self.formats, self.matrix, self.check_unchanged = store.formats, store.matrix, store.check_unchanged
        self._sources: dict[str, str] = {}
        for source in store.names():
            made = convert(source, store.tensor(source))
            if not isinstance(made, Mapping) or not all(isinstance(tensor, Tensor) for tensor in made.values()):
                raise LtserveError(f"convert() must return a dict of names and tensors, and for {source} it did not")
            for name in made:
                if self._sources.setdefault(name, source) != source:
                    raise LtserveError(f"both {self._sources[name]} and {source} are converted to {name}")

    @property
    def weights_digest(self) -> str:
        return self._store.weights_digest

    def names(self) -> list[str]:
        return list(self._sources)

    def tensor(self, name: str) -> Tensor:
        source = self._sources[name]
        return self._convert(source, self._store.tensor(source))[name].contiguous()
