"""The three block-sparse matmuls. A name's letters say whether the output, `a` and `b` are dense or sparse.

Their gradients are the same three matmuls. `dds` is `dsd` on the transposes, so a device needs only two kernels.
"""

from typing import Any

import torch
from torch import Tensor

from ltserve.kernels.sparse import backend
from ltserve.kernels.sparse.matrix import Matrix, check_types
from ltserve.kernels.sparse.topology import Topology

BLOCKINGS = 16, 32, 64, 128


def dsd(a: Matrix, b: Tensor) -> Tensor:
    _check("dsd", a, a=(a, Matrix), b=(b, Tensor))
    return _dsd(a._topology, a.data, b, False)


def dds(a: Tensor, b: Matrix) -> Tensor:
    _check("dds", b, a=(a, Tensor), b=(b, Matrix))
    return _dsd(b._topology.t(), b.data, a.T, True).T


def sdd(a: Tensor, b: Tensor, topo: Matrix) -> Matrix:
    """Computes the blocks of `a @ b` that are present in `topo`, whose values are not read."""
    _check("sdd", topo, a=(a, Tensor), b=(b, Tensor), topo=(topo, Matrix))
    if topo.shape != (shape := (a.shape[0], b.shape[1])):
        raise ValueError(f"sdd needs a topo of the output's shape, {shape}, not {tuple(topo.shape)}")
    return topo.with_data(_sdd(topo._topology, a, b))


def _check(name: str, sparse: Matrix, **operands: tuple[Any, type[Tensor] | type[Matrix]]) -> None:
    for argument, (operand, kind) in operands.items():
        check_types(name, kind, **{argument: operand})
    a, b = operands["a"][0], operands["b"][0]
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"{name} needs shapes (m, k) and (k, n), not {tuple(a.shape)} and {tuple(b.shape)}")
    if sparse.blocking not in BLOCKINGS:
        raise ValueError(f"{name} needs a blocking among {BLOCKINGS}, not {sparse.blocking}")
    if len(devices := {str(each.device) for each in (a, b, sparse)}) > 1 or a.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} needs all its operands on the CPU or on one GPU, not on {sorted(devices)}")
    if a.dtype != b.dtype or a.dtype not in backend.dtypes(sparse.data):
        wanted = " or ".join(map(str, backend.dtypes(sparse.data)))
        raise ValueError(f"{name} on {a.device} needs a and b both {wanted}, not {a.dtype} and {b.dtype}")


def _dsd(topology: Topology, data: Tensor, dense: Tensor, column_major: bool) -> Tensor:
    out: Tensor = _Dsd.apply(topology, data, dense, column_major)  # type: ignore[no-untyped-call]
    return out


def _sdd(topology: Topology, a: Tensor, b: Tensor) -> Tensor:
    if topology.transposed:
        return _sdd(topology.t(), b.T, a.T)
    data: Tensor = _Sdd.apply(topology, a, b)  # type: ignore[no-untyped-call]
    return data


def _is_column_major(x: Tensor) -> bool:
    """Gradients are given their tensor's memory layout, so that autograd need not copy them."""
    return x.stride(0) == 1 and x.stride(1) != 1


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


class _Dsd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, topology: Topology, data: Tensor, dense: Tensor, column_major: bool) -> Tensor:
        ctx.topology = topology
        ctx.save_for_backward(data, dense)
        shape = topology.shape[0], dense.shape[1]
        out = torch.empty_permuted(shape, (1, 0) if column_major else (0, 1), dtype=dense.dtype, device=dense.device)
        if not (data.numel() and out.numel()):
            return out.zero_()
        blocks = data.contiguous().mT if topology.transposed else data.contiguous()
        offsets, _, columns, block_ids = topology.by_row
        with backend.kernels(data) as kernels:
            kernels.dsd(blocks, offsets, columns, block_ids, _with_unit_stride(dense), out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (data, dense), (_, for_data, for_dense, _) = ctx.saved_tensors, ctx.needs_input_grad
        d_data = _sdd(ctx.topology, d_out, dense.T) if for_data else None
        return None, d_data, _dsd(ctx.topology.t(), data, d_out, _is_column_major(dense)) if for_dense else None, None


class _Sdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, topology: Topology, a: Tensor, b: Tensor) -> Tensor:
        ctx.topology = topology
        ctx.save_for_backward(a, b)
        _, rows, columns, _ = topology.by_row
        data = a.new_empty(len(rows), topology.blocking, topology.blocking)
        if not (data.numel() and a.numel()):
            return data.zero_()
        with backend.kernels(data) as kernels:
            kernels.sdd(_with_unit_stride(a), _with_unit_stride(b), rows, columns, data)
        return data

    @staticmethod
    def backward(ctx: Any, d_data: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (_, for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        d_a = _dsd(ctx.topology, d_data, b.T, _is_column_major(a)) if for_a else None
        return None, d_a, _dsd(ctx.topology.t(), d_data, a, _is_column_major(b.T)).T if for_b else None
