"""Sizes each memory pool from the options, the model's shape and the container's limits."""

from collections import Counter
from dataclasses import dataclass

import msgspec

from ltserve.host import accelerators, limits
from ltserve.profiling import overheads
from ltserve.profiling.ledger import breakdown
from ltserve.profiling.shape import ModelShape, adapter_floats
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.layout import Cluster, DataParallelism, Layout
from ltserve.spec.memory import Bytes
from ltserve.spec.options import MAX_NUM_SEQS, EngineOptions
from ltserve.spec.training import MAX_RANK

GPU_SHARE = 0.9  # the share of a GPU's memory used without --memory. The rest covers the driver and errors in the plan
SET_ASIDE_SHARE = 0.4  # training's share of what is left after one context's KV, where the pool cannot lend


class InsufficientMemory(LtserveError):
    """The options need more memory than there is. Any other mistake in them is a plain `LtserveError`."""

    def __init__(self, cause: str, remedy: str, shortfall: int) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause = cause
        self.shortfall = shortfall  # bytes that the KV pool lacks for one context


@dataclass(frozen=True)
class Capacity:
    limit: int  # bytes for the ranks that share one memory: a host's or a GPU's
    ranks: int  # how many ranks share it
    block_bytes: int  # the size of a KV block, summed over those ranks
    spare: int  # bytes left after the weights and the runtime
    blocks: int
    max_model_len: int
    max_sequences: int
    adapter_slots: int
    max_lora_rank: int
    slot_floats: int
    train_bytes: int | None  # for each rank; None if jobs borrow from the KV pool
    host_blocks: int
    host_slots: int
    warnings: list[str]

    @property
    def highest_rank(self) -> int:
        """That of an adapter that takes all the slots."""
        return min(MAX_RANK, self.max_lora_rank * self.adapter_slots)

    def blocks_for(self, size: int) -> int:
        """How many KV blocks must be given up to free `size` bytes on each rank."""
        return -(-size * self.ranks // self.block_bytes)


def ranks_per_host(layout: Layout, cluster: Cluster | None) -> int:
    ranks, hosts = layout.size, cluster.hosts if cluster else 1
    if ranks % hosts:
        fitting = ", ".join(str(count) for count in range(1, ranks + 1) if ranks % count == 0)
        raise LtserveError(f"--tp times --pp is {ranks}, which {hosts} hosts cannot share evenly; use {fitting} hosts")
    return ranks // hosts


def threads_per_rank(threads: int | None, ranks: int) -> int:
    return max(1, (threads or limits.cores()) // ranks)


def training_options(options: EngineOptions, shape: ModelShape, engines: int) -> EngineOptions:
    """Shares the host among engines that only train. By default they get 3/4 of what weights and runtimes leave."""
    gpus = len(accelerators.usable(shape.target))
    sharers = -(-engines // max(1, gpus // shape.layout.size))  # of one memory
    if options.train_memory is None:
        held = sum(_fullest(shape, _groups(shape, None, gpus)).values())
        memory = max(0, default_limit(shape) // sharers - held) * 3 // 4
    else:
        memory = options.train_memory // sharers
    threads = threads_per_rank(options.threads, engines)
    return msgspec.structs.replace(options, train_memory=memory, threads=threads, language_models=sharers)


def distributed_train_bytes(
    shape: ModelShape, parallelism: DataParallelism, local_ranks: int, options: EngineOptions, *, full: bool
) -> int:
    """The bytes that each of a host's ranks may use for a distributed job, including any trainable weights."""
    frozen = max(share.frozen_bytes(parallelism) for share in shape.with_experts_spread(parallelism).ranks)
    runtime, sharers = (overheads.CUDA_RUNTIME, 1) if shape.target.arch else (overheads.RANK_RUNTIME, local_ranks)
    if options.train_memory is not None:
        return options.train_memory // sharers
    return max(0, (options.memory or default_limit(shape)) // sharers - runtime - frozen * (not full)) * 7 // 8


def device_memory(shape: ModelShape) -> int:
    """The memory of the container, or of a GPU."""
    if not shape.target.arch:
        return limits.memory()
    if not (found := accelerators.usable(shape.target)):
        raise LtserveError("this machine has no such GPU to read the memory size from; give it, such as --memory 80GiB")
    return min(each.memory for each in found)


def default_limit(shape: ModelShape) -> int:
    return int(device_memory(shape) * GPU_SHARE) if shape.target.arch else device_memory(shape)


def plan(options: EngineOptions, shape: ModelShape, *, gpus: int | None = None) -> Capacity:
    """Divides the memory among the KV pool, adapters and training. With fewer `gpus` than ranks, ranks share them."""
    context, limit, device = shape.context_length, options.memory or default_limit(shape), shape.target.device
    if (options.max_model_len or 0) > context:
        raise LtserveError(f"--max-model-len is {options.max_model_len}, and the model's context is {context}")
    groups = _groups(shape, options.cluster, gpus)
    count, fixed = len(groups[0]), _fullest(shape, groups)
    block_bytes = max(sum(shape.ranks[rank].block_bytes for rank in group) for group in groups)

    lora_rank = options.max_lora_rank or shape.max_lora_rank
    asked = shape.max_adapters if options.max_adapters is None else options.max_adapters
    slot_floats = max(1, *(adapter_floats(share.projections, lora_rank) for share in shape.ranks))
    slot_bytes = 4 * slot_floats * count
    reserved: Bytes = {"adapters": slot_bytes * bool(asked), "offloaded": options.host_memory * (device == "cpu")}
    loading = 4 * adapter_floats(shape.projections, lora_rank) if asked and device == "cpu" else 0
    headroom, training = overheads.headroom(count, loading), options.train_memory or 0
    taken = sum(fixed.values()) + sum(reserved.values()) + headroom
    # Without --memory, take half of what remains, since other processes need memory too. A GPU is not shared.
    exclusive = options.memory or (device == "cuda" and options.language_models == 1)
    spare = (limit - taken - training) // (1 if exclusive else 2 * options.language_models)
    length = options.max_model_len or max(2, shape.longest_in(spare // block_bytes))
    if (least := shape.blocks(length) * block_bytes) > spare:
        wanted = options.max_model_len or context
        kv = shape.blocks(wanted) * block_bytes
        raise InsufficientMemory(
            f"{mib(limit)} of memory is too little for {breakdown(fixed, reserved)}, headroom {mib(headroom)}, "
            + (f"--train-memory {mib(training)}, " if training else "")
            + f"and {mib(kv)} for the KV of {wanted} tokens"
            + " and a recurrent state" * bool(shape.slot_blocks)
            + ("" if exclusive else ", as without --memory a server takes only half of what remains"),
            f"give --memory {mib(taken + training + kv)} or more"
            + (", or lower --max-model-len" if options.max_model_len else ", or less for a shorter context"),
            least - spare,
        )
    warnings = []
    if not options.max_model_len and length < context:
        warnings.append(f"Memory allows a context of {length} tokens, of the model's {context}; see --memory")

    # One context comes first. Of the rest, more adapters may have a quarter, or all if they were asked for by number.
    room = (spare - least) // (4 if options.max_adapters is None else 1)
    if (slots := min(asked, 1 + room // slot_bytes)) < asked:
        warnings.append(f"Memory allows {slots} adapters at once, of the {asked} asked for; see --memory")
    spare -= max(0, slots - 1) * slot_bytes
    sequences, borrows = options.max_num_seqs or MAX_NUM_SEQS, False
    if options.train_memory is None:
        # Without --memory, a small model's requests cannot fill a GPU, and jobs get what they leave.
        left_over = 0 if options.memory else spare - _useful_blocks(shape, sequences, length) * block_bytes
        if not shape.target.lends_kv_blocks or (device == "cuda" and not slots):  # without slots there are no jobs
            training = int((spare - least) * SET_ASIDE_SHARE) * bool(slots)
            spare -= training
        elif not exclusive or 2 * left_over > spare:
            training = left_over if exclusive else spare // 2
        else:
            borrows = True
            spare -= min(spare - least, count * overheads.pool_rounding(shape, spare // count) * (device == "cuda"))
    blocks = spare // block_bytes
    if shape.slot_blocks and not options.max_num_seqs and (fitting := blocks // 4 // shape.slot_blocks) < sequences:
        sequences = max(1, fitting)  # each also needs room for its KV and two snapshots
        warnings.append(f"Memory allows the recurrent state of {sequences} requests at once; see --memory")
    host_slots = options.host_memory // 4 // slot_bytes if asked else 0
    return Capacity(
        limit=limit,
        ranks=count,
        block_bytes=block_bytes,
        spare=limit - sum(fixed.values()),
        blocks=blocks if options.memory or borrows else min(blocks, _useful_blocks(shape, sequences, length)),
        max_model_len=length,
        max_sequences=sequences,
        adapter_slots=slots,
        max_lora_rank=lora_rank,
        slot_floats=slot_floats,
        train_bytes=None if borrows else training // count,
        host_blocks=(options.host_memory - host_slots * slot_bytes) // block_bytes,
        host_slots=host_slots,
        warnings=warnings,
    )


def grant(capacity: Capacity, shape: ModelShape, least: int, most: int) -> int:
    """The bytes for each rank of a job that needs `least` and is fastest with `most`. It may be under `least`."""
    if capacity.train_bytes is not None:
        return capacity.train_bytes
    idle = min(capacity.blocks // 2, capacity.blocks - shape.blocks(capacity.max_model_len))
    wanted = max(least, min(most, idle * capacity.block_bytes // capacity.ranks))
    return min(wanted, (capacity.blocks - 1) * capacity.block_bytes // capacity.ranks)


def _useful_blocks(shape: ModelShape, sequences: int, length: int) -> int:
    """The most blocks that so many requests of that length can use."""
    return sequences * (shape.blocks(length) + shape.snapshot_blocks) + shape.spare_blocks(length)


def _groups(shape: ModelShape, cluster: Cluster | None, gpus: int | None = None) -> list[range]:
    """Groups the ranks that share one memory: a host's or a GPU's."""
    size, each = shape.layout.size, ranks_per_host(shape.layout, cluster)
    if not shape.target.arch:
        return [range(first, first + each) for first in range(0, size, each)]
    step = min(gpus or each, each)
    return [range(first + i, first + each, step) for first in range(0, size, each) for i in range(step)]


def _fullest(shape: ModelShape, groups: list[range]) -> Bytes:
    """The fixed memory of the fullest group, which decides because hosts and GPUs are assumed to be alike."""
    return max((_fixed(shape, group) for group in groups), key=lambda each: sum(each.values()))


def _fixed(shape: ModelShape, group: range) -> Bytes:
    total = Counter({} if shape.target.arch else overheads.front(shape))
    for rank in group:
        total.update(overheads.worker(shape, rank, len(group)))
    return dict(total)
