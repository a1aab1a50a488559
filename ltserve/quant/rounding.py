"""Choosing a matrix's scales and codes."""

import torch
from torch import Tensor
from torch.nn import functional

from ltserve.quant.formats import FACTOR, ScaledFormat

_SLAB_VALUES = 1 << 18  # rounded at a time, so that the float32 copies stay in cache and small beside the matrix
_GPU_SLAB_VALUES = 1 << 26  # enough to repay a launch
_LEAST_PEAK = 1e-30  # keeps the scale of a block of zeros above zero
_QUIET = 1e-3
_DAMPING = 0.01
_BATCH_COLUMNS = 64


def quantize(weight: Tensor, format: ScaledFormat, moments: Tensor | None = None) -> dict[str, Tensor]:
    """`moments` are the inputs' second moments. Given each input's own, the scales suit the large inputs. Given the
    whole matrix of them, the rounding does too. The work is done where `weight` lies.
    """
    moments = moments if moments is None else moments.to(weight.device)
    hessian = moments if moments is not None and moments.ndim == 2 else None
    importance = moments if hessian is None else hessian.diagonal()
    if importance is not None:  # an input that the sample left quiet must still count for something
        importance = importance / importance.mean().clamp(min=_LEAST_PEAK) + _QUIET
    factor = format.factor(max(abs(float(extreme)) for extreme in weight.aminmax()))
    most = _SLAB_VALUES if weight.is_cpu else _GPU_SLAB_VALUES
    rows = len(weight) if hessian is not None else max(1, most // weight.shape[1])
    slabs = []
    for slab in weight.split(-(-rows // format.block_rows) * format.block_rows):
        values = slab.float() if factor is None else slab.float() / factor
        scales = _search(values, format, importance)
        spread = format.spread(scales, values.shape)
        elements = format.nearest(values / spread) if hessian is None else _compensate(values, spread, format, hessian)
        slabs.append(format.store(elements, scales))
    stored = {suffix: torch.cat([slab[suffix] for slab in slabs]).cpu() for suffix in slabs[0]}
    return stored if factor is None else stored | {FACTOR: factor}


def _search(values: Tensor, format: ScaledFormat, importance: Tensor | None) -> Tensor:
    """Each block's scale: the candidate with the least squared error, weighted by each column's `importance`."""
    down, across = format.grid(values.shape)
    height, width = format.block_rows, format.block_columns or values.shape[1]
    padding = 0, across * width - values.shape[1], 0, down * height - values.shape[0]
    blocks = functional.pad(values, padding).view(down, height, across, width)
    weights = None if importance is None else functional.pad(importance, padding[:2]).view(across, width)
    peak = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=_LEAST_PEAK)
    best, least = peak, torch.full_like(peak, torch.inf)
    for scale in format.candidates(peak):
        scaled = blocks / scale
        errors = format.nearest(scaled).sub_(scaled).square_()
        error = (errors if weights is None else errors.mul_(weights)).sum((1, 3), keepdim=True) * (
            scale / peak
        ).square()
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best.view(down, across)


def _compensate(values: Tensor, scales: Tensor, format: ScaledFormat, hessian: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): each column's rounding error is pushed onto the columns not yet rounded.

    The scales are fixed beforehand, which leaves the order free: the columns with the largest inputs go first.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True)
    damped = hessian[order][:, order].double()
    damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + _LEAST_PEAK)
    carry = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    carry = (carry / carry.diagonal()[:, None]).float()

    columns, scales = values.T[order], scales.T[order]
    elements = torch.empty_like(columns)
    for first in range(0, len(columns), _BATCH_COLUMNS):
        end = min(first + _BATCH_COLUMNS, len(columns))
        for i in range(first, end):
            elements[i] = format.nearest(columns[i] / scales[i])
            columns[i].addcmul_(elements[i], scales[i], value=-1)  # from here on, the column's error
            columns[i + 1 : end].addr_(carry[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(carry[first:end, end:].T, columns[first:end], alpha=-1)
    return elements[order.argsort()].T.contiguous()
