"""Sizing the engine from its options, the model and the container's limits."""

import logging
import math
from dataclasses import dataclass

from ltserve.host import limits
from ltserve.package.manifest import Manifest, Native
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.layout import Cluster
from ltserve.spec.options import EngineOptions

MIB = 1 << 20
RUNTIME_BYTES = 400 * MIB
"""What a worker may take beside its weights and KV pool: torch, activations and logits."""

log = logging.getLogger("ltserve")


@dataclass(frozen=True)
class Capacity:
    threads: int  # for each rank
    blocks: int
    max_model_len: int
    adapter_slots: int
    max_lora_rank: int
    slot_floats: int
    train_bytes: int  # for each rank


def for_training_alone(native: Native) -> int:
    return max(0, limits.memory() - native.weight_bytes - len(native.ranks) * RUNTIME_BYTES) * 3 // 4


def ranks_each(manifest: Manifest, cluster: Cluster | None) -> int:
    """On a host."""
    ranks, hosts = manifest.layout.size, cluster.hosts if cluster else 1
    if ranks % hosts:
        fitting = ", ".join(str(count) for count in range(1, ranks + 1) if ranks % count == 0)
        raise LtserveError(f"--tp times --pp is {ranks}, which {hosts} hosts cannot share evenly; it suits {fitting}")
    return ranks // hosts


def threads_each(threads: int | None, ranks: int) -> int:
    return max(1, (threads or limits.cores()) // ranks)


def plan(options: EngineOptions, native: Native, manifest: Manifest) -> Capacity:
    context_length = manifest.context_length
    if (options.max_model_len or 0) > context_length:
        raise LtserveError(f"--max-model-len is {options.max_model_len}, and the model's context is {context_length}")
    # Hosts are taken to be alike, so the one with the most to hold decides.
    count = ranks_each(manifest, options.cluster)
    hosts = [native.ranks[first : first + count] for first in range(0, len(native.ranks), count)]
    weights = max(sum(rank.weight_bytes for rank in host) for host in hosts)
    block_bytes = max(sum(rank.block_bytes for rank in host) for host in hosts)
    limit, fixed = limits.memory(), weights + count * RUNTIME_BYTES
    if (options.memory or 0) > limit:
        raise LtserveError(f"--memory is {mib(options.memory or 0)}, and this container has {mib(limit)}")
    # Left to ourselves, we take half of what remains: the front process and our neighbours need memory too.
    spare = options.memory - fixed if options.memory else (limit - fixed) // (2 * options.language_models)
    training = options.train_memory or 0
    if training and training > (options.memory or limit) - fixed:
        raise LtserveError(
            f"--train-memory is {mib(training)}, and the weights and the runtime leave only "
            f"{mib((options.memory or limit) - fixed)}"
        )
    spare -= training if options.memory else training // 2
    affordable = spare // block_bytes

    length = options.max_model_len or max(1, min(context_length, affordable * native.block_size))
    each = math.ceil(length / native.block_size)
    if each > affordable:
        raise LtserveError(
            f"{mib(options.memory or limit)} of memory is too little: the weights take {mib(weights)}, "
            f"the runtime {mib(count * RUNTIME_BYTES)}, and the KV of {each * native.block_size} tokens "
            f"{mib(each * block_bytes)}; give --memory {mib(fixed + each * block_bytes)} or more"
            + (", or lower --max-model-len" if options.max_model_len else "")
        )
    if not options.max_model_len and length < context_length:
        log.warning("Memory allows a context of %d tokens, of the model's %d; see --memory", length, context_length)

    # One context comes first. Of the rest, adapters and training may each have a quarter.
    quarter = (spare - each * block_bytes) // 4
    rank = options.max_lora_rank or manifest.max_lora_rank
    slot_floats = rank * sum(projection.inputs + projection.outputs for projection in native.projections)
    asked = manifest.max_adapters if options.max_adapters is None else options.max_adapters
    if (slots := min(asked, max(1, quarter // max(1, 4 * slot_floats)))) < asked:
        log.warning("Memory allows %d adapters at once, of the %d asked for; see --memory", slots, asked)
    spare -= min(quarter, slots * 4 * slot_floats)
    if options.train_memory is None:
        training = quarter if options.memory else spare // 2
        spare -= training if options.memory else 0

    blocks = spare // block_bytes
    blocks = blocks if options.memory else min(blocks, options.max_num_seqs * each)
    return Capacity(threads_each(options.threads, count), blocks, length, slots, rank, slot_floats, training // count)
