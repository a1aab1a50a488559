"""AdamW, Muon and SGD, with gradient clipping."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ltserve.kernels import aoti
from ltserve.parallel import partition
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import OptimizerStep, Recipe

BETAS, EPSILON = (0.9, 0.999), 1e-8
MUON_MOMENTUM = 0.95
_SLICE = 1 << 17  # values: few enough that serving never waits long for one slice
_GPU_SLICE = 1 << 24  # enough to repay a launch


def moments_of(recipe: Recipe) -> tuple[str, ...]:
    """The names under which the optimizer's state is saved."""
    is_muon = (
        recipe.optimizer == "muon" and not recipe.full
    )  # with every weight, AdamW steps all but the blocks' matrices
    return () if recipe.optimizer == "sgd" else ("mean",) if is_muon else ("mean", "mean_square")


def clipping_for(norm: float, recipe: Recipe, step: int) -> float:
    """The factor that brings a gradient of this norm within `max_grad_norm`."""
    if not math.isfinite(norm):
        raise LtserveError(f"the gradient of step {step} is NaN or infinite; lower the learning rate")
    return min(1, recipe.max_grad_norm / (norm + 1e-6)) if recipe.max_grad_norm else 1


def update(
    parameters: Tensor, gradient: Tensor, moments: Sequence[Tensor], step: OptimizerStep, clipping: float, decay: float
) -> None:
    """Updates `parameters` in place, by AdamW if there are moments and by SGD if there are none."""
    rate = step.learning_rate
    if not moments:
        parameters.mul_(1 - rate * decay).sub_(gradient, alpha=rate * clipping)
        return
    tensors = [[part] for part in (parameters, gradient, *moments)] + [[], [parameters.new_full((), step.step)]]
    settings = {"lr": rate, "beta1": BETAS[0], "beta2": BETAS[1], "weight_decay": decay, "eps": EPSILON}
    scale = None if clipping == 1 else parameters.new_full((), 1 / clipping)
    # This is the kernel of `torch.optim.AdamW(fused=True)`, which would import torch's compiler and stall serving.
    torch._fused_adamw_(*tensors, grad_scale=scale, amsgrad=False, maximize=False, **settings)  # type: ignore[call-overload]


def muon_direction(gradient: Tensor, mean: Tensor, clipping: float) -> Tensor:
    """Updates the momentum, and returns Nesterov's direction, which Muon then orthogonalizes."""
    mean.lerp_(gradient.mul_(clipping), 1 - MUON_MOMENTUM)
    return gradient.lerp(mean, MUON_MOMENTUM).bfloat16()


def muon_update(parameters: Tensor, orthogonal: Tensor, shape: Sequence[int], rate: float, decay: float) -> None:
    """`shape` is the whole matrix's. It scales the update to AdamW's size, so that they share learning rates."""
    parameters.mul_(1 - rate * decay).add_(orthogonal, alpha=-rate * 0.2 * math.sqrt(max(shape)))


class FlatOptimizer:
    """Steps one flat tensor a slice at a time, with a pause for serving before each slice or matrix."""

    def __init__(
        self,
        parameters: Tensor,
        gradient: Tensor,
        recipe: Recipe,
        pause: Callable[[], None],
        shapes: Sequence[tuple[int, int]],
        share: tuple[int, int] = (0, 1),
    ) -> None:
        """`shapes` are those of the matrices that follow each other in `parameters`.

        With a rank and a number of ranks as its `share`, it updates and keeps moments for only its `shard` of them.
        """
        span = partition.shard_range(len(shapes), *share)  # of whole matrices, which Muon needs
        first, end = (sum(map(math.prod, shapes[:at])) for at in (span.start, span.stop))
        self.gradient, self.shard, self._shapes = gradient, slice(first, end), shapes[span.start : span.stop]
        parameters = parameters[self.shard]
        moments = moments_of(recipe)
        self.state = {"parameters": parameters} | {name: torch.zeros_like(parameters) for name in moments}
        self._recipe, self._pause = recipe, pause
        self.state_bytes = len(moments) * parameters.nbytes

    def step(self, step: OptimizerStep) -> float:
        """Applies the gradient and clears it. Returns its norm before clipping."""
        norm = math.hypot(*(float(gradient.double().norm()) for (gradient,) in self._slices(self.gradient)))
        clipping = clipping_for(norm, self._recipe, step.step)
        tensors, decay = (self.gradient[self.shard], *self.state.values()), self._recipe.weight_decay
        if self._recipe.optimizer == "muon":
            pieces = (tensor.split([*map(math.prod, self._shapes)]) for tensor in tensors if self._shapes)
            for shape, gradient, parameters, mean in zip(self._shapes, *pieces, strict=True):
                self._pause()
                orthogonal = aoti.orthogonalize(muon_direction(gradient, mean, clipping).view(shape))
                muon_update(parameters.view(shape), orthogonal, shape, step.learning_rate, decay)
        else:
            for gradient, parameters, *moments in self._slices(*tensors):
                update(parameters, gradient, moments, step, clipping, decay)
        self.gradient.zero_()
        return norm

    def _slices(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        size = _SLICE if self.gradient.is_cpu else _GPU_SLICE
        for pieces in zip(*(tensor.split(size) for tensor in tensors), strict=True):
            self._pause()
            yield pieces
