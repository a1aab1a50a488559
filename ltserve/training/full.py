"""Every weight as the subject of a job."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import safetensors
import torch
from torch import Tensor, distributed
from torch.optim.adamw import adamw

from ltserve.kernels import device
from ltserve.models import saving
from ltserve.package.manifest import WeightPart
from ltserve.parallel.grid import add_up, in_buckets
from ltserve.profiling.budget import full_state
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import BeginJob, OptimizerStep, Row, SaveResult
from ltserve.training.base import LoadedModel
from ltserve.training.dense import DenseBatch
from ltserve.training.distributed.fsdp import FsdpModel
from ltserve.training.distributed.shards import ParameterShard, shards_of
from ltserve.training.optimizer import BETAS, EPSILON, clipping_for, moments_of


class TrainedWeights:
    def __init__(
        self, base: LoadedModel, order: BeginJob, units: FsdpModel, holders: dict[WeightPart, list[int]]
    ) -> None:
        assert base.grid
        self._base, self._grid, self._recipe, self._units = base, base.grid, order.recipe, units
        self._pieces = shards_of(base, base.grid, holders)
        self._shapes = {part.name: part.shape for part in sorted(holders, key=lambda part: part.name)}
        self._kinds = "parameters", *moments_of(order.recipe)
        for piece in self._pieces:
            piece.moments = [torch.zeros_like(piece.values) for _ in self._kinds[1:]]
        self.size = sum(map(math.prod, self._shapes.values()))
        self.own = sum(math.prod(piece.part.held) for piece in self._pieces)
        shard = sum(piece.values.nbytes for piece in self._pieces)
        self.held = full_state(
            4 * self.own, shard, len(self._kinds) - 1, base.parallelism, offloaded=device.current().cuda
        )
        if order.state:
            self._restore(order.state)

    def batch(self, rows: list[Row], balance: float, seed: int | None, *, reference: bool = False) -> DenseBatch:
        return DenseBatch(self._base, rows, lambda: None, balance)

    def collect(self) -> list[Tensor]:
        self._units.collect()
        vectors = (piece.gradient for piece in self._pieces if len(piece.part.shape) == 1)  # which FSDP does not have
        in_buckets(vectors, partial(add_up, group=self._grid.data))
        for twins, some in groupby((piece for piece in self._pieces if piece.twins), lambda piece: piece.twins):
            in_buckets((piece.gradient.div_(piece.repeats) for piece in some), partial(add_up, group=twins))
        return [piece.gradient for piece in self._pieces]

    def step(self, order: OptimizerStep) -> float:
        squares = sum(float(piece.gradient.norm(dim=-1).double().square().sum()) for piece in self._counted())
        norm = math.sqrt(add_up(torch.tensor(squares, dtype=torch.float64)))
        clipping = clipping_for(norm, self._recipe, order.step)
        for piece in self._pieces:
            if piece.values.numel():
                self._move(piece, order, clipping)
        for piece in self._pieces:
            piece.holder.grad = None
        self.publish()
        return norm

    def state(self) -> list[Tensor]:
        return [tensor for piece in self._pieces for tensor in (piece.values, *piece.moments)]

    def publish(self) -> None:
        self._units.forget()

    def save_state(self, path: Path) -> None:
        shapes = {f"{kind}/{name}": shape for kind in self._kinds for name, shape in self._shapes.items()}
        tensors = (whole(name) for whole in map(self._joining, range(len(self._kinds))) for name in self._shapes)
        if self._grid.rank == 0:
            saving.write_floats(path, shapes, tensors)
        for _ in tensors:  # the other ranks only give their pieces
            pass

    def save(self, order: SaveResult) -> None:
        result, whole = saving.CheckpointWriter(self._base.model.checkpoint, self._shapes.keys()), self._joining(0)
        if self._grid.rank == 0:
            result.write(Path(order.folder), whole, order.record)
        else:
            for name in result.order:
                whole(name)

    def _move(self, piece: ParameterShard, order: OptimizerStep, clipping: float) -> None:
        """As usual, norms and biases do not decay."""
        values, rate = piece.values, order.learning_rate
        decay = self._recipe.weight_decay if values.ndim > 1 else 0
        if not piece.moments:
            values.mul_(1 - rate * decay).sub_(piece.gradient, alpha=rate * clipping)
            return
        mean, mean_square = piece.moments
        tensors = (
            [values],
            [piece.gradient],
            [mean],
            [mean_square],
            list[Tensor](),
            [values.new_full((), order.step - 1)],
        )
        settings = {"beta1": BETAS[0], "beta2": BETAS[1], "lr": rate, "weight_decay": decay, "eps": EPSILON}
        scale = None if clipping == 1 else values.new_full((), 1 / clipping)
        adamw(*tensors, fused=True, grad_scale=scale, amsgrad=False, maximize=False, **settings)  # type: ignore[arg-type]

    def _counted(self) -> Iterator[ParameterShard]:
        return (piece for piece in self._pieces if piece.counts)

    def _joining(self, kind: int) -> Callable[[str], Tensor]:
        """All ranks ask for the same tensors in the same order, and rank 0 gets each whole."""
        ours = {piece.part.name: piece for piece in self._counted()}

        def whole(name: str) -> Tensor:
            tensor = torch.zeros(self._shapes[name])
            if piece := ours.get(name):
                tensor[piece.place] = (piece.values, *piece.moments)[kind]
            distributed.reduce(tensor, 0)
            return tensor

        return whole

    def _restore(self, path: str) -> None:
        try:
            with safetensors.safe_open(path, "pt") as saved:
                for piece in self._pieces:
                    for kind, tensor in zip(self._kinds, (piece.values, *piece.moments), strict=True):
                        whole = saved.get_tensor(f"{kind}/{piece.part.name}")  # mapped, so only this piece is read
                        tensor.copy_(whole.view(piece.part.shape)[piece.place])
        except (safetensors.SafetensorError, RuntimeError, OSError) as error:
            raise LtserveError(f"cannot resume from {path}, which every host must be able to read: {error}") from None
