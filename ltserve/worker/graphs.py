"""A package's compiled graphs, loaded with their weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from ltserve.host.files import cache_folder, digest, write_file
from ltserve.kernels import device, library, ops
from ltserve.kernels.aoti import GraphRunner
from ltserve.layers.images import LAYOUT_COLUMNS, ImageInputs
from ltserve.layers.slots import LoraSlots
from ltserve.package.manifest import KERNELS, Graph, Role
from ltserve.package.reader import Package
from ltserve.spec.target import FEW_TOKENS
from ltserve.worker import weights


def unpack(package: Package, members: Sequence[str]) -> Path:
    """Extracts `members` to a folder named by their contents. Workers share it, so a kill leaves nothing stray."""
    contents = {PurePosixPath(member).name: package.read(member) for member in members}
    folder = cache_folder("native") / digest(*contents, *contents.values())
    folder.mkdir(exist_ok=True)
    for name, data in contents.items():
        if not (path := folder / name).exists() or path.read_bytes() != data:
            write_file(path, data)
    return folder


def load_kernels(package: Package, threads: int, cpus: Sequence[int] = ()) -> str:
    """Loads the package's CPU kernels, and returns the variant in use, such as avx2."""
    return library.load(unpack(package, [KERNELS]) / PurePosixPath(KERNELS).name, threads, cpus)


class Graphs:
    """Runs the graphs after checking their inputs, since a graph would silently misread a wrong dtype or stride."""

    def __init__(self, package: Package, rank: int = 0, loaded: list[Tensor] | None = None) -> None:
        """Loads the rank's weights from the package, unless they are given as `loaded`."""
        self.native = package.native()
        self.rank = rank_code = self.native.ranks[rank]
        self.weights = loaded or weights.load(package, rank_code.weights)
        self.device = device.current()
        if self.device.gpu and not self.device.cuda:
            _ = self.device.ops  # an interpreted graph calls each op in Python, and looks for them as it loads
        self._runners = {role: load_graph(package, graph, self.weights) for role, graph in rank_code.graphs.items()}
        self.no_slots = LoraSlots(rank_code.projections, torch.empty(1, 1, device=self.device.torch_device))

    def forward(
        self,
        inputs: Tensor,
        positions: Tensor,
        rows: Tensor,
        tables: list[Tensor],
        pages: list[Tensor],
        adapters: ops.Adapters | None = None,
    ) -> Tensor:
        """Runs this rank's layers on token ids, or on the previous stage's output. Writes their state into `pages`."""
        tokens = self._count(inputs)
        adapters = adapters or self.no_adapters(tokens)
        if input_width := self.rank.input_width:
            _check("the previous stage's activations", inputs, torch.float32, (tokens, input_width))
        else:
            _check("ids", inputs, torch.int32, (tokens,))
        for name, tensor in (("positions", positions), ("rows", rows), ("slots", adapters.slots)):
            _check(name, tensor, torch.int32, (tokens,))
        shapes: list[tuple[int, ...]]
        shapes = [(self._count(tables[0], spare=1), tables[0].shape[-1])] * len(self.native.windows)
        if slot_blocks := self.native.slot_blocks:
            shapes += (len(tables[-2]), slot_blocks), (tokens,)
        indices = list(tables)
        if tower := self.native.tower:
            layout, embeddings = (indices.pop(len(self.native.windows)) for _ in range(2))
            _check("the images' layout", layout, torch.int32, (tokens, LAYOUT_COLUMNS))
            _check("embeddings", embeddings, torch.float32, (len(embeddings), tower.shape.embedding_width))
        for table, shape in zip(indices, shapes, strict=True):
            _check("tables", table, torch.int32, shape)
        return self._runner("stage", "few_stage", tokens).run([inputs, positions, rows, *tables, *adapters, *pages])

    def same_tables(self, table: Tensor, positions: Tensor) -> list[Tensor]:
        """Uses one table for all cache groups, and saves no state. It is for whole sequences that no step continues."""
        unsaved = table.new_zeros(1, self.native.slot_blocks), torch.full_like(positions, -1)
        tower = self.native.tower
        images = (
            ImageInputs.of((([], at, 1) for at in positions.tolist()), tower.shape.embedding_width) if tower else ()
        )
        return [*[table] * len(self.native.windows), *images, *(unsaved if self.native.slot_blocks else ())]

    def no_adapters(self, tokens: int) -> ops.Adapters:
        return self.no_slots.choose(torch.from_numpy(np.full(tokens, -1, np.int32)).to(self.device.torch_device))

    def head(self, hidden: Tensor) -> Tensor:
        """Runs the LM head, and returns this rank's shard of the logits."""
        _check("hidden", hidden, torch.float32, (self._count(hidden), self.native.width))
        return self._runner("head", "few_head", len(hidden)).run([hidden])

    def log_softmax(self, logits: Tensor) -> Tensor:
        runner = self._runners.get("log_softmax")
        return runner.run([logits]) if runner else ops.log_softmax(logits)

    def sample(self, logits: Tensor, settings: list[float]) -> list[int]:
        """Samples a token per row, or -1 if it is not finite. `settings` has five numbers for each row."""
        if runner := self._runners.get("sample"):
            table = torch.tensor(settings, dtype=torch.float64).view(len(logits), -1)
            return runner.run([logits, table.to(logits.device, non_blocking=True)]).tolist()
        tokens: list[int] = torch.ops.ltserve.sample.default(logits, settings)
        return tokens

    def _runner(self, role: Role, for_few: Role, tokens: int) -> GraphRunner:
        return self._runners[for_few if tokens <= FEW_TOKENS and for_few in self._runners else role]

    def _count(self, tensor: Tensor, spare: int = 0) -> int:
        if not 1 <= (rows := tensor.shape[0]) <= self.native.max_tokens + spare:
            raise ValueError(f"the graphs take 1 to {self.native.max_tokens} rows, not {rows}")
        return rows


def load_graph(package: Package, graph: Graph, loaded: Sequence[Tensor] | Mapping[int, Tensor]) -> GraphRunner:
    member = PurePosixPath(graph.library)
    folder = unpack(package, package.members(f"{member.parent}/"))
    constants = {name: loaded[i] for name, i in graph.constants.items()}
    return GraphRunner(folder / member.name, constants, device.current().torch_device)


def _check(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {dtype} of shape {shape}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    if tensor.is_cuda != device.current().cuda:
        raise ValueError(f"{name} must be on {device.current().torch_device}, not on {tensor.device}")
