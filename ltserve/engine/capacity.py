"""Sizing the engine from its options, the model and the container's limits."""

import logging
import math
from dataclasses import dataclass

from ltserve.host import limits
from ltserve.package.manifest import Native
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import EngineOptions

MIB = 1 << 20
RUNTIME_BYTES = 400 * MIB
"""What a worker may take beside its weights and KV pool: torch, activations and logits."""

log = logging.getLogger("ltserve")


@dataclass(frozen=True)
class Capacity:
    threads: int
    blocks: int
    max_model_len: int


def plan(options: EngineOptions, native: Native, context_length: int) -> Capacity:
    if (options.max_model_len or 0) > context_length:
        raise LtserveError(f"--max-model-len is {options.max_model_len}, and the model's context is {context_length}")
    limit, fixed = limits.memory(), native.weight_bytes + RUNTIME_BYTES
    if (options.memory or 0) > limit:
        raise LtserveError(f"--memory is {_mib(options.memory or 0)}, and this container has {_mib(limit)}")
    # Left to ourselves, we take half of what remains: the front process and our neighbours need memory too.
    spare = options.memory - fixed if options.memory else (limit - fixed) // 2
    affordable = spare // native.block_bytes

    length = options.max_model_len or max(1, min(context_length, affordable * native.block_size))
    each = math.ceil(length / native.block_size)
    if each > affordable:
        raise LtserveError(
            f"{_mib(options.memory or limit)} of memory is too little: the weights take {_mib(native.weight_bytes)}, "
            f"the runtime {_mib(RUNTIME_BYTES)}, and the KV of {each * native.block_size} tokens "
            f"{_mib(each * native.block_bytes)}; give --memory {_mib(fixed + each * native.block_bytes)} or more"
            + (", or lower --max-model-len" if options.max_model_len else "")
        )
    if not options.max_model_len and length < context_length:
        log.warning("Memory allows a context of %d tokens, of the model's %d; see --memory", length, context_length)
    blocks = affordable if options.memory else min(affordable, options.max_num_seqs * each)
    return Capacity(options.threads or limits.cores(), blocks, length)


def _mib(size: int) -> str:
    return f"{math.ceil(size / MIB)}MiB"
