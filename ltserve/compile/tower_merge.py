"""`--merge` for a vision tower: its tensors with an adapter's factors added, as they are read."""

import re
from pathlib import Path

from torch import Tensor

from ltserve.compile.lora_maths import merged
from ltserve.compile.merge import LIMITS
from ltserve.models.mapped import Rename
from ltserve.models.store import TensorStore
from ltserve.models.vision.tower import VisionTower
from ltserve.package.adapter import AdapterFiles
from ltserve.package.manifest import TOWER
from ltserve.spec.errors import LtserveError, format_names


class MergedTower:
    def __init__(self, store: TensorStore, tower: VisionTower, adapter: Path) -> None:
        def our_name(module: str) -> str:
            name = f"{TOWER}{module.removeprefix('model.')}.weight"
            for rule in tower.rules:
                name = re.sub(rule.pattern, rule.replacement, name) if isinstance(rule, Rename) else name
            return name

        given = AdapterFiles.read(adapter, LIMITS).tower_factors()
        self._factors = {our_name(module): pair for module, pair in given.items()}
        if unknown := self._factors.keys() - (set(store.names()) - store.formats().keys()):
            raise LtserveError(f"the adapter changes tensors that the tower lacks in 16 bits: {format_names(unknown)}")
        self._base, self.name, self.files, self.origin = store, store.name, store.files, store.origin
        self.kv_dtype, self.calibration, self.weights_digest = store.kv_dtype, store.calibration, store.weights_digest
        self.names, self.formats, self.matrix = store.names, store.formats, store.matrix
        self.check_unchanged = store.check_unchanged

    def changes(self, name: str) -> bool:
        return name in self._factors

    def tensor(self, name: str) -> Tensor:
        tensor, pair = self._base.tensor(name), self._factors.get(name)
        if pair and tensor.shape != (len(pair.b), pair.a.shape[1]):
            raise LtserveError(f"the adapter's factors for {name} do not fit its shape, {list(tensor.shape)}")
        return merged(tensor, pair) if pair else tensor
