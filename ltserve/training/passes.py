"""One pack's way through the model and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ltserve.models.language_model import LanguageModel
from ltserve.training.batch import PackedBatch

LOGITS_BYTES = 12 << 20  # at one time, however many labels there are
LEAST_HEAD_ROWS = 32

State = tuple[Tensor | None, ...]  # between two blocks


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor  # of each label
    right: int  # labels that were the likeliest token


Weigh = Callable[[Tensor], Tensor]
"""From the labels' log-probabilities to the loss's gradient with respect to each."""


def measure(model: LanguageModel, batch: PackedBatch, vocab_size: int) -> Scores:
    with model.running(batch), torch.no_grad():
        return _score(model, batch, _hidden(model, batch, 0, (model.embed(batch.pack.ids), None)), vocab_size)[0]


def learn(model: LanguageModel, batch: PackedBatch, vocab_size: int, weigh: Weigh, recomputed: int) -> Scores:
    """Adds to the batch's gradient. The first `recomputed` blocks keep only their inputs, and run again when their turn
    comes, to the same bits. torch's own checkpointing would import its compiler, and stall serving for seconds.
    """
    with model.running(batch):
        with torch.no_grad():
            states: list[State] = [(model.embed(batch.pack.ids), None)]
            for block in model.blocks[:recomputed]:
                states.append(block(*states[-1], batch))
        state = _leaves(states.pop(), asking=bool(states))
        hidden = _hidden(model, batch, recomputed, state)
        scores, slopes = _score(model, batch, hidden, vocab_size)
        _backward((hidden,), (slopes * weigh(scores.logprobs)[:, None],))
        for block in reversed(model.blocks[:recomputed]):
            gradients = tuple(None if tensor is None else tensor.grad for tensor in state)
            state = _leaves(states.pop(), asking=bool(states))
            _backward(block(*state, batch), gradients)
    return scores


def kept_bytes(model: LanguageModel, batch: PackedBatch) -> int:
    """What autograd holds for each token when no block is recomputed."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == batch.positions.shape:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with model.running(batch), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        _hidden(model, batch, 0, (model.embed(batch.pack.ids), None))
    return sum(kept.values()) // len(batch.positions)


def head_rows(vocab_size: int) -> int:
    return max(LEAST_HEAD_ROWS, LOGITS_BYTES // (4 * vocab_size))


def _hidden(model: LanguageModel, batch: PackedBatch, first: int, state: State) -> Tensor:
    """Of the tokens that a label follows."""
    for block in model.blocks[first:]:
        state = block(*state, batch)
    hidden: Tensor = model.norm(*state)[0]
    return hidden.index_select(0, batch.pack.predicting)


def _score(model: LanguageModel, batch: PackedBatch, hidden: Tensor, vocab_size: int) -> tuple[Scores, Tensor]:
    """Also gives each log-probability's gradient with respect to its own hidden state, if those ask for one. So a
    slice's logits are done with before the loss is known, even a loss that depends on all of them.
    """
    logprobs, slopes, right = torch.empty(len(hidden)), torch.empty_like(hidden), 0
    for rows in batch.slices(len(hidden), head_rows(vocab_size)):
        leaf, targets = hidden[rows].detach().requires_grad_(hidden.requires_grad), batch.pack.targets[rows, None]
        logits = model.head(leaf)
        every = torch.ops.ltserve.log_softmax(logits.detach().contiguous())
        logprobs[rows] = every.gather(1, targets)[:, 0]
        right += int((logprobs[rows] >= every.amax(1)).sum())
        if leaf.requires_grad:
            _backward((logits,), (every.exp_().neg_().scatter_add_(1, targets, torch.ones(targets.shape)),))
            assert leaf.grad is not None
            slopes[rows] = leaf.grad
    return Scores(logprobs, right), slopes


def _leaves(state: State, *, asking: bool) -> State:
    return tuple(None if tensor is None else tensor.detach().requires_grad_(asking) for tensor in state)


def _backward(outputs: State, gradients: State) -> None:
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
