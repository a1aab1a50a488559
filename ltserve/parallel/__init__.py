"""Ranks: how sizes are shared out among them, and how they reach each other.

These names are public. They work on any group of torch.distributed, and have gradients.
"""

from ltserve.parallel.ring import ring_attention, zigzag
from ltserve.parallel.sequence import all_gather, reduce_scatter

__all__ = ["all_gather", "reduce_scatter", "ring_attention", "zigzag"]
