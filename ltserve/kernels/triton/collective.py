"""The all-reduce op of GPU graphs. It calls back into Python, which costs nothing once a CUDA graph has captured it.

It has its own module because it is the only Python op that serving needs, and serving should not import Triton.
"""

from collections.abc import Callable

import torch
from torch import Tensor

sum_over_ranks: Callable[[Tensor], Tensor] = Tensor.clone
"""Sums a tensor over the tensor-parallel ranks. A worker that has peers replaces it."""

_library = torch.library.Library("ltserve_gpu", "FRAGMENT")  # `custom_op` would import torch's compiler
_library.define("all_reduce(Tensor x, int tag) -> Tensor")
_library.impl("all_reduce", lambda x, tag: sum_over_ranks(x), "CompositeExplicitAutograd")
_library.impl("all_reduce", lambda x, tag: torch.empty_like(x), "Meta")

lt_all_reduce = torch.ops.ltserve_gpu.all_reduce.default
