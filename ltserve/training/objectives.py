"""Each method's loss, from the log-probabilities of a microbatch's labels."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ltserve.spec.training import GrpoSettings, PackedSequence, TrainResult
from ltserve.training.loss import LabelLogprobs


class Objective(Protocol):
    def gradients(self, logprobs: Tensor) -> Tensor:
        """The gradient of the summed loss with respect to each log-probability."""

    def result(self, scores: LabelLogprobs) -> TrainResult: ...


class CrossEntropyLoss:
    def gradients(self, logprobs: Tensor) -> Tensor:
        return -torch.ones_like(logprobs)

    def result(self, scores: LabelLogprobs) -> TrainResult:
        return TrainResult(loss=-float(scores.logprobs.double().sum()), correct=scores.correct)


@dataclass(frozen=True)
class DpoLoss:
    """The DPO loss, over rows that come in chosen and rejected pairs."""

    rows: list[PackedSequence]
    reference: Tensor  # the reference model's margins
    beta: float

    def gradients(self, logprobs: Tensor) -> Tensor:
        gradient = self.beta * torch.sigmoid(-self.beta * (margins(logprobs, self.rows) - self.reference))
        return _for_labels(torch.stack([-gradient, gradient], 1).flatten().float(), self.rows)

    def result(self, scores: LabelLogprobs) -> TrainResult:
        policy = margins(scores.logprobs, self.rows)
        loss = functional.softplus(-self.beta * (policy - self.reference)).sum()
        return TrainResult(loss=float(loss), correct=int((policy > 0).sum()))


class GrpoLoss:
    """GRPO's clipped surrogate loss. A token's gradient is zero once its ratio has passed `clip` in its favour.

    Given the `reference` model's log-probabilities, it adds the paper's estimate of the KL divergence, r - log r - 1.
    """

    def __init__(self, rows: list[PackedSequence], settings: GrpoSettings, reference: Tensor | None = None) -> None:
        self._advantages = _for_labels(torch.tensor([row.advantage for row in rows]), rows)
        self._sampled = torch.tensor([logprob for row in rows for logprob in row.sampled])
        self._clip, self._kl_coef, self._reference = settings.clip, settings.kl_coef, reference

    def gradients(self, logprobs: Tensor) -> Tensor:
        _, gains, clipped = self._terms(logprobs)
        surrogate = torch.where(gains <= clipped, -gains, 0)
        return (
            surrogate if self._reference is None else surrogate - self._kl_coef * (self._reference - logprobs).expm1()
        )

    def result(self, scores: LabelLogprobs) -> TrainResult:
        ratios, gains, clipped = self._terms(scores.logprobs)
        loss = -float(torch.minimum(gains, clipped).sum())
        if self._reference is not None:
            log_ratios = self._reference - scores.logprobs
            loss += self._kl_coef * float((log_ratios.expm1() - log_ratios).sum())
        return TrainResult(loss=loss, ratio_error=float((ratios - 1).abs().max()))

    def _terms(self, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ratios = (logprobs - self._sampled).exp()
        return ratios, ratios * self._advantages, ratios.clamp(1 - self._clip, 1 + self._clip) * self._advantages


def margins(logprobs: Tensor, rows: list[PackedSequence]) -> Tensor:
    """Each pair's chosen log-probability minus its rejected one."""
    pieces = logprobs.double().split([len(row.label_positions) for row in rows])
    sums = torch.tensor([float(piece.sum()) for piece in pieces], dtype=torch.float64)
    return sums[0::2] - sums[1::2]


def _for_labels(values: Tensor, rows: list[PackedSequence]) -> Tensor:
    return values.repeat_interleave(torch.tensor([len(row.label_positions) for row in rows], dtype=torch.int64))
