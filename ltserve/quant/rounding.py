"""Choosing a matrix's scales and codes."""

import torch
from torch import Tensor
from torch.nn import functional

from ltserve.quant.formats import FACTOR, ScaledFormat

_CHUNK_VALUES = 1 << 18  # rounded at a time, so that the float32 copies stay in cache and small beside the matrix
_GPU_CHUNK_VALUES = 1 << 26  # enough to amortize a kernel launch
_MIN_PEAK = 1e-30  # keeps the scale of a block of zeros above zero
_MIN_IMPORTANCE = 1e-3
_DAMPING = 0.01
_BATCH_COLUMNS = 64


def quantize(weight: Tensor, format: ScaledFormat, moments: Tensor | None = None) -> dict[str, Tensor]:
    """Quantizes `weight` on its own device. `moments` are the second moments of the layer's inputs.

    A vector of them weights the search for scales towards large inputs. A full matrix (the Hessian) adds GPTQ.
    """
    moments = moments if moments is None else moments.to(weight.device)
    hessian = moments if moments is not None and moments.ndim == 2 else None
    importance = moments if hessian is None else hessian.diagonal()
    if importance is not None:  # an input that the sample never activated must still count for something
        importance = importance / importance.mean().clamp(min=_MIN_PEAK) + _MIN_IMPORTANCE
    factor = format.factor(max(abs(float(extreme)) for extreme in weight.aminmax()))
    most = _CHUNK_VALUES if weight.is_cpu else _GPU_CHUNK_VALUES
    rows = len(weight) if hessian is not None else max(1, most // weight.shape[1])
    chunks = []
    for chunk in weight.split(-(-rows // format.block_rows) * format.block_rows):
        values = chunk.float() if factor is None else chunk.float() / factor
        scales = _search(values, format, importance)
        expanded = format.expand_scales(scales, values.shape)
        elements = format.nearest(values / expanded) if hessian is None else _gptq(values, expanded, format, hessian)
        chunks.append(format.store(elements, scales))
    stored = {suffix: torch.cat([chunk[suffix] for chunk in chunks]).cpu() for suffix in chunks[0]}
    return stored if factor is None else stored | {FACTOR: factor}


def _search(values: Tensor, format: ScaledFormat, importance: Tensor | None) -> Tensor:
    """Returns each block's scale: the candidate with the least squared error, weighted by `importance` per column."""
    down, across = format.grid(values.shape)
    height, width = format.block_rows, format.block_columns or values.shape[1]
    padding = 0, across * width - values.shape[1], 0, down * height - values.shape[0]
    blocks = functional.pad(values, padding).view(down, height, across, width)
    weights = None if importance is None else functional.pad(importance, padding[:2]).view(across, width)
    peak = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=_MIN_PEAK)
    best, least = peak, torch.full_like(peak, torch.inf)
    for scale in format.candidates(peak):
        scaled = blocks / scale
        errors = format.nearest(scaled).sub_(scaled).square_()
        error = (errors if weights is None else errors.mul_(weights)).sum((1, 3), keepdim=True)
        error = error * (scale / peak).square()
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best.view(down, across)


def _gptq(values: Tensor, scales: Tensor, format: ScaledFormat, hessian: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): each column's rounding error is pushed onto the columns not yet rounded.

    The scales are fixed beforehand, which leaves the order free: the columns with the largest inputs go first.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True)
    damped = hessian[order][:, order].double()
    damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + _MIN_PEAK)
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
