"""Autograd for the ops that treat each token alone. Weights are frozen, so only activations get gradients.

The products and attention run long enough to need pauses, so theirs is in `training`.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from ltserve.kernels import device


class AddNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = device.ops().lt_add_norm(x, residual, weight, eps)
        ctx.save_for_backward(total)
        ctx.norm = weight, eps
        return normed, total

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_total: Tensor) -> tuple[Tensor | None, ...]:
        d_x = device.ops().add_norm_backward(*ctx.saved_tensors, d_normed.contiguous(), d_total.contiguous(), *ctx.norm)
        return *(d_x if needed else None for needed in ctx.needs_input_grad[:2]), None, None


class AllReduce(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tag: int) -> Any:
        return device.ops().lt_all_reduce(x, tag)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None


class FanOut(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return device.ops().lt_all_reduce(d_out.contiguous(), 0)


class GatedAct(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Any:
        ctx.save_for_backward(gate_up)
        return device.ops().lt_gated_act(gate_up)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return device.ops().gated_act_backward(*ctx.saved_tensors, d_out.contiguous())


class Rope(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, *settings: Any) -> Any:
        query_norm = settings[2]
        ctx.save_for_backward(None if query_norm is None else qkv)  # a rotation is undone without its input
        ctx.settings = settings
        return device.ops().lt_rope(qkv, *settings)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return device.ops().rope_backward(*ctx.saved_tensors, d_out.contiguous(), *ctx.settings), *[None] * len(
            ctx.settings
        )
