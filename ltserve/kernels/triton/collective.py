"""The all-reduce of a GPU's graphs. It calls back into Python, which costs nothing once a CUDA graph has recorded it.

Serving needs this op alone, and so need not import Triton.
"""

from collections.abc import Callable

import torch
from torch import Tensor

summing: Callable[[Tensor], Tensor] = Tensor.clone
"""Over the ranks of a stage. A worker that has peers sets it."""

_library = torch.library.Library("ltserve_gpu", "FRAGMENT")  # `custom_op` would import torch's compiler
_library.define("all_reduce(Tensor x, int tag) -> Tensor")
_library.impl("all_reduce", lambda x, tag: summing(x), "CompositeExplicitAutograd")
_library.impl("all_reduce", lambda x, tag: torch.empty_like(x), "Meta")

lt_all_reduce = torch.ops.ltserve_gpu.all_reduce.default
