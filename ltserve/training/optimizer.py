"""AdamW and SGD on one flat tensor. `torch.optim` would import torch's compiler, and stall serving for seconds."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ltserve.spec.errors import LtserveError
from ltserve.spec.training import Recipe

BETAS, EPSILON = (0.9, 0.999), 1e-8
_SLICE = 1 << 17  # values: all that a slice touches stays in cache
_GPU_SLICE = 1 << 24  # enough to repay a launch


def moments_of(recipe: Recipe) -> tuple[str, ...]:
    return ("mean", "mean_square") if recipe.optimizer == "adamw" else ()


def clipping_for(norm: float, recipe: Recipe, step: int) -> float:
    if not math.isfinite(norm):
        raise LtserveError(f"the gradient of step {step} is NaN or infinite; lower the learning rate")
    return min(1, recipe.max_grad_norm / (norm + 1e-6)) if recipe.max_grad_norm else 1


class Optimizer:
    def __init__(
        self, parameters: Tensor, gradient: Tensor, recipe: Recipe, pause: Callable[[], None], own: slice = slice(None)
    ) -> None:
        """It keeps moments for its `own` parameters, and changes only those."""
        self.gradient, self._own, parameters = gradient, own, parameters[own]
        moments = moments_of(recipe)
        self.state = {"parameters": parameters} | {name: torch.zeros_like(parameters) for name in moments}
        self._recipe, self._pause = recipe, pause
        self.held = len(moments) * parameters.nbytes

    def step(self, number: int, learning_rate: float) -> float:
        """Applies the gradient and clears it. Returns its norm before clipping."""
        recipe = self._recipe
        norm = math.hypot(*(float(gradient.double().norm()) for (gradient,) in self._slices(self.gradient)))
        clipping = clipping_for(norm, recipe, number)
        for gradient, parameters, *moments in self._slices(self.gradient[self._own], *self.state.values()):
            gradient *= clipping
            parameters *= 1 - learning_rate * recipe.weight_decay
            if moments:
                mean, mean_square = moments
                mean.lerp_(gradient, 1 - BETAS[0])
                mean_square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
                denominator = mean_square.sqrt().div_(math.sqrt(1 - BETAS[1] ** number)).add_(EPSILON)
                parameters.addcdiv_(mean, denominator, value=-learning_rate / (1 - BETAS[0] ** number))
            else:
                parameters.sub_(gradient, alpha=learning_rate)
        self.gradient.zero_()
        return norm

    def _slices(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        size = _SLICE if self.gradient.is_cpu else _GPU_SLICE
        for pieces in zip(*(tensor.split(size) for tensor in tensors), strict=True):
            self._pause()
            yield pieces
