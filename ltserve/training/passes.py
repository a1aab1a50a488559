"""The forward and backward pass of one microbatch through this rank's blocks."""

from typing import Any

import torch
from torch import Tensor

from ltserve.models.language_model import LanguageModel, State
from ltserve.training.batch import PackedBatch


class TrainingPass:
    """Runs a forward pass. The first `recomputed` blocks keep only their inputs, and rerun in the backward pass.
    None means a forward pass only. `torch.utils.checkpoint` would import the compiler, and stall serving for seconds.
    """

    def __init__(self, model: LanguageModel, batch: PackedBatch, inputs: Tensor, recomputed: int | None) -> None:
        self._model, self.batch = model, batch
        with model.using_batch(batch), torch.no_grad():
            with torch.set_grad_enabled(recomputed is not None):
                self._entered = model.stage_input(inputs, batch.images)  # requires a gradient if the embedding trains
            self._input_requires_grad = not model.first or any(
                tensor is not None and tensor.requires_grad for tensor in self._entered
            )
            self._states = [self._entered]
            for block in model.blocks[: recomputed or 0]:
                self._states.append(block(*self._states[-1], batch))
            with torch.set_grad_enabled(recomputed is not None):
                state = self._entry = self._pop()
                for block in model.blocks[recomputed or 0 :]:
                    state = block(*state, batch)
                out = model.stage_output(state)
                # The last stage keeps only the tokens that predict a label.
                self.out = batch.gathered(out).index_select(0, batch.packed.logits_indices) if model.last else out

    def backward(self, gradient: Tensor) -> Tensor | None:
        """Accumulates the weights' gradients. Returns the gradient of the inputs, unless they were token ids."""
        with self._model.using_batch(self.batch):
            backward((self.out,), (gradient,))
            while self._states:
                gradients, self._entry = _gradients(self._entry), self._pop()
                backward(self._model.blocks[len(self._states)](*self._entry, self.batch), gradients)
            if not self._model.first:
                return torch.cat([tensor for tensor in _gradients(self._entry) if tensor is not None], 1)
            backward(self._entered, _gradients(self._entry))
            return None

    def _pop(self) -> State:
        state, requires_grad = self._states.pop(), bool(self._states) or self._input_requires_grad
        return tuple(None if tensor is None else tensor.detach().requires_grad_(requires_grad) for tensor in state)


def saved_bytes_per_token(model: LanguageModel, batch: PackedBatch, inputs: Tensor) -> int:
    """The bytes of activations that autograd saves for each token when no block is recomputed."""
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.ndim and len(tensor) in (len(batch.positions), batch.local_tokens):
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        TrainingPass(model, batch, inputs, 0)
    return sum(saved.values()) // len(batch.positions)


def _gradients(state: State) -> State:
    return tuple(leaf if leaf is None else torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in state)


def backward(outputs: State, gradients: State) -> None:
    pairs = [(out, d) for out, d in zip(outputs, gradients, strict=True) if out is not None and d is not None]
    # Through a scalar: given gradients, `torch.autograd.backward` first imports sympy, to compare their shapes.
    if roots := [_Root.apply(out, d) for out, d in pairs if out.requires_grad]:  # type: ignore[no-untyped-call]
        torch.autograd.backward(roots)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None
