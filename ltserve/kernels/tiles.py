"""Attention between some queries and some keys, `[tokens, heads, dim]`, in a form that can be merged with others.

`totals` has the logarithm of each query's sum of weights. A CPU has torch's flash kernel for this; a GPU takes batched
products, in tiles that are large enough to repay their launches.
"""

import torch
from torch import Tensor

from ltserve.kernels import aoti

_HIDDEN = -1e30  # finite, so that a query which sees no key here gets a weight of zero, and not NaN


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the totals."""
    if not _fused(q):
        scores = _scores(q, k, mask, scale)
        totals = scores.logsumexp(3, keepdim=True)
        return _ungrouped(scores.sub_(totals).exp_() @ _grouped(v, k)), _ungrouped(totals)
    out, totals = aoti.cpu_flash(_batched(q), _batched(k), _batched(v), _bias(mask), scale)
    return out[0].transpose(0, 1), totals[0].T[:, :, None]


def attend_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, totals: Tensor, mask: Tensor | None, scale: float
) -> list[Tensor]:
    """These keys' part of the gradients of `q`, `k` and `v`. `out` and `totals` are over all the keys."""
    if _fused(q):
        tensors = *map(_batched, (d_out, q, k, v, out)), _batched(totals)[..., 0]
        return [each[0].transpose(0, 1) for each in aoti.cpu_flash_backward(tensors, _bias(mask), scale)]
    weights = _scores(q, k, mask, scale).sub_(_grouped(totals, k)).exp_()
    d_out, q, v, out, k = (_grouped(x, k) for x in (d_out, q, v, out, k))
    d_scores = (d_out @ v.mT).sub_((d_out * out).sum(3, keepdim=True)).mul_(weights).mul_(scale)
    d_k, d_v = (d_scores.mT @ q).sum(1, keepdim=True), (weights.mT @ d_out).sum(1, keepdim=True)
    return [_ungrouped(each) for each in (d_scores @ k, d_k, d_v)]


def _fused(q: Tensor) -> bool:
    return q.is_cpu


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _grouped(q * scale, k) @ _grouped(k, k).mT
    return scores if mask is None else scores.masked_fill_(~mask, _HIDDEN)


def _bias(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else torch.where(mask, 0.0, _HIDDEN)


def _batched(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """`[KV heads, heads of a group, tokens, dim]`."""
    return torch.unflatten(x.transpose(0, 1), 0, (k.shape[1], -1))


def _ungrouped(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)
