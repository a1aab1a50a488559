"""Model parallelism: how tensors are split among ranks, and how the ranks communicate.

The names exported here are public. They work on any torch.distributed group, and are differentiable.
"""

from ltserve.parallel.ring import ring_attention, zigzag
from ltserve.parallel.sequence import all_gather, reduce_scatter

__all__ = ["all_gather", "reduce_scatter", "ring_attention", "zigzag"]
