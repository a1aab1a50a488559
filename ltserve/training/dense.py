"""The matmuls of a training pass in full fine-tuning, forward and backward.

Matrices are read in the model's 16-bit format, bf16 or f16. Their gradients are summed in float32, in place: through
autograd each pass's gradient would be rounded to the matrix's own type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from ltserve.kernels import aoti
from ltserve.layers import Embedding, Linear
from ltserve.layers.experts import ExpertLinear
from ltserve.layers.weight import Weight
from ltserve.training.batch import PackedBatch, joined


def parts_of(weight: Weight) -> nn.ParameterList:
    """The parameters of a fused matrix's parts. FSDP swaps what the list holds, so read it at each use."""
    parts = weight.get_submodule("parts")
    assert isinstance(parts, nn.ParameterList)
    return parts


def gradient_of(matrix: Tensor) -> Tensor:
    if matrix.grad is None:
        matrix.grad_dtype = torch.float32
        matrix.grad = torch.zeros_like(matrix, dtype=torch.float32)
    return matrix.grad


class DenseBatch(PackedBatch):
    def matmul(self, layer: Linear, x: Tensor) -> Tensor:
        out = self._dense(x, layer.weight, range(len(layer.weight.spec.parts)), self.in_fp8(layer))
        return out if layer.bias is None else out + layer.bias.data

    def expert_matmul(self, layer: ExpertLinear, x: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(experts, torch.arange(layer.local.start, layer.local.stop + 1).to(experts)).cpu()
        routed, stride = order[bounds[0] : bounds[-1]], len(layer.weight.spec.parts) // len(layer.local)
        inputs = x.reshape(-1, layer.inputs)
        runs = inputs.index_select(0, routed // (len(order) // len(inputs))).split(bounds.diff().tolist())
        outputs = [self._dense(run, layer.weight, range(i * stride, (i + 1) * stride)) for i, run in enumerate(runs)]
        return x.new_zeros(len(order), layer.outputs).index_copy(0, routed, joined(outputs)).view(len(x), -1)

    def look_up(self, layer: Embedding, ids: Tensor) -> Tensor:
        out: Tensor = _LookUp.apply(ids, self._grad_anchor, layer.weight)  # type: ignore[no-untyped-call]
        return out

    def aux_loss_weight(self, router: Linear) -> float:
        return self._aux_loss_weight

    def _dense(self, x: Tensor, weight: Weight, parts: range, fp8: bool = False) -> Tensor:
        out: Tensor = _DenseMatmul.apply(x, self._grad_anchor, weight, parts, fp8)  # type: ignore[no-untyped-call]
        return out


class _DenseMatmul(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, weight: Weight, parts: Sequence[int], fp8: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.parts, ctx.add = weight, parts, _add_fp8_matmul if fp8 else _add_matmul
        outputs = [_multiply_weights(x, parts_of(weight)[i].T) for i in parts]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,), matrices = ctx.saved_tensors, [parts_of(ctx.weight)[i] for i in ctx.parts]
        d_x = torch.zeros_like(x)
        for matrix, d_part in zip(matrices, d_out.split([len(m) for m in matrices], 1), strict=True):
            ctx.add(d_x, d_part, matrix)
            ctx.add(gradient_of(matrix), d_part.T, x)
        return d_x, None, None, None, None


class _LookUp(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, anchor: Tensor, weight: Weight) -> Tensor:
        ctx.ids, ctx.weight = ids, weight
        table: Tensor = parts_of(weight)[0]
        return table.index_select(0, ids).float()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, ...]:
        gradient_of(parts_of(ctx.weight)[0]).index_put_((ctx.ids,), d_out, accumulate=True)
        return None, None, None


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """A matmul in float32 on a CPU. A GPU's tensor cores read bfloat16, and sum in float32."""
    return a @ b.float() if a.is_cpu else torch.mm(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32)


def _multiply_weights(x: Tensor, matrix: Tensor) -> Tensor:
    """A forward matmul keeps every bit of the weights. On a GPU, an f16 matrix is split into two exact bf16 terms."""
    if x.is_cpu or matrix.dtype != torch.float16:
        return _multiply(x, matrix)
    leading = matrix.bfloat16()
    return _multiply(x, leading) + _multiply(x, matrix.float() - leading)


def _add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.is_cpu:
        total.addmm_(a, b.float())
    else:
        total += _multiply(a, b)


def _add_fp8_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    (left, left_scale), (right, right_scale) = _to_fp8(a), _to_fp8(b.T)
    total += aoti.scaled_matmul(left, right.T, left_scale, right_scale)[: len(total), : total.shape[1]]


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds a matrix with one scale, and pads it to the multiples of 16 that the library needs."""
    scale = x.abs().amax().float().clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    padded = functional.pad(x.float() / scale, (0, -x.shape[1] % 16, 0, -len(x) % 16))
    return padded.to(torch.float8_e4m3fn).contiguous(), scale
