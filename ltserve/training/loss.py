"""The labels' log-probabilities, a slice of logits at a time. Each rank sees only its share of the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ltserve.kernels import device, ops
from ltserve.parallel import shares
from ltserve.parallel.grid import all_reduce_sum
from ltserve.profiling.budget import head_rows
from ltserve.training.base import LoadedModel
from ltserve.training.passes import TrainingPass, backward


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor  # of each label, on the host
    correct: int  # labels that were the likeliest token


def score(base: LoadedModel, forward: TrainingPass, weight: float | None = None) -> tuple[Scores, Tensor]:
    """Returns the labels' scores and, if the pass learns, each log-probability's gradient by its hidden state.

    So a slice's logits are freed before the loss is known, even a loss that depends on all labels. A head that trains
    cannot wait for the loss: it needs the `weight` that all labels share, which the gradients then include.
    """
    hidden, batch, stage = forward.out, forward.batch, base.mesh.stage
    ours = shares.of_width(base.vocab_size, base.mesh.layout.tp_rank(base.mesh.rank), stage.size)
    logprobs, gradients, correct = hidden.new_empty(len(hidden)), torch.zeros_like(hidden), 0
    for rows in batch.slices(len(hidden), head_rows(base.vocab_size, device.current().target, weight is not None)):
        leaf, targets = hidden[rows].detach().requires_grad_(hidden.requires_grad), batch.pack.targets[rows, None]
        with base.model.using_batch(batch), torch.set_grad_enabled(leaf.requires_grad):
            logits = base.model.head(leaf)
        every = ops.log_softmax(logits.detach())
        if stage.size > 1:
            total = logits.detach()[:, :1] - every[:, :1]  # the logsumexp of this rank's logits
            every += total - stage.gather(total).logsumexp(0)
        held = ((targets >= ours.start) & (targets < ours.stop)).float()
        places = (targets - ours.start).clamp(0, len(ours) - 1)
        picked, tops = stage.gather(torch.cat([every.gather(1, places) * held, every.amax(1, True)], 1)).unbind(2)
        logprobs[rows] = picked.sum(0)
        correct += int((logprobs[rows] >= tops.amax(0)).sum())
        if leaf.requires_grad:
            every = ops.label_gradients(every, places, held)
            backward((logits,), (every if weight is None else every.mul_(weight),))
            assert leaf.grad is not None
            gradients[rows] = leaf.grad
        del logits, every  # before the next slice's are allocated
    if not (whole := batch.pack.whole):
        return Scores(logprobs.cpu(), correct), gradients
    found = torch.zeros(len(whole.targets) + 1)
    found[batch.pack.labels], found[-1] = logprobs.cpu(), correct
    all_reduce_sum(found, batch.ring)
    return Scores(found[:-1], int(found[-1])), gradients
