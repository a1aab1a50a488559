"""Forecasts a workload's memory, and whether a server with the same options would hold it."""

import sys
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from ltserve.host import usage
from ltserve.profiling import budget, capacity, overheads
from ltserve.profiling.budget import JobSize, TrainingBudget
from ltserve.profiling.capacity import Capacity, InsufficientMemory
from ltserve.profiling.ledger import FRONT
from ltserve.profiling.shape import ModelShape, adapter_floats
from ltserve.spec.errors import mib
from ltserve.spec.layout import DataParallelism, Layout
from ltserve.spec.memory import Bytes
from ltserve.spec.options import EngineOptions
from ltserve.spec.target import Device


class Link(Struct, frozen=True):
    """What decides a step's time on other hardware."""

    bandwidth: int  # bytes a second that a rank can send
    latency: float  # seconds
    flops: float  # that a rank sustains


class Workload(Struct, frozen=True):
    """Requests, adapters and a training job that are all in memory at once."""

    sequences: int
    tokens: int  # in each sequence
    adapters: int
    train_tokens: int | None  # in a job's longest example
    train_rank: int
    parallelism: DataParallelism | None = None  # if set, the workload is only a distributed `lt-tune` job
    full: bool = False
    step_tokens: int | None = None  # in all of an optimizer step's examples
    link: Link | None = None


class Traffic(Struct, frozen=True):
    """What the average rank of one layout sends in an optimizer step."""

    layout: Layout
    parallelism: DataParallelism
    sent: dict[str, int]  # bytes, by the kind of parallelism: tp, pp, cp, ep and dp
    seconds: float | None  # of the step, given a link
    share: float | None  # of that time, in communication
    peak: int = 0  # of memory
    fits: bool = True
    counted: int | None = None  # the bytes that it did send, if it was measured


class Forecast(Struct, frozen=True):
    model: str
    parameters: int
    quant: str
    kv_dtype: str
    layout: Layout
    device: Device
    workload: Workload
    memory: int  # of the host, or of each GPU
    limit: int  # the part of it that this workload may take; it fits if and only if the peak is no larger
    peak: int
    processes: dict[str, Bytes]  # at that peak
    kv_tokens: int  # how many the KV pool could hold, at any concurrency
    kv_tokens_needed: int  # how many the workload takes, in whole blocks
    recomputed: int | None  # how many blocks the job recomputes on a rank
    fault: str | None  # why it does not fit
    advice: list[str] = []  # changes that would make it fit, cheapest first
    advised: dict[str, int] = {}  # the peak after each of them
    traffic: list[Traffic] = []  # of a distributed job: this layout's, and then that of any others


def forecast(shape: ModelShape, options: EngineOptions, work: Workload) -> Forecast:
    device = shape.target.device
    options = replace(options, max_model_len=work.tokens, max_num_seqs=work.sequences)
    blocks, job = work.sequences * shape.blocks(work.tokens), None
    least = most = granted = 0
    if work.train_tokens:
        job = JobSize(adapter_floats(shape.projections, work.train_rank), work.train_tokens + shape.max_tokens)
        least, most = budget.needs(job, shape)
    # On a CPU the ranks draw on one memory, and on GPUs each has its own.
    together, sharers = (sum, shape.layout.size) if device == "cpu" else (max, 1)
    block_bytes = together(share.block_bytes for share in shape.ranks)
    try:
        sizes = capacity.plan(options, shape)
        granted = capacity.grant(sizes, shape, least, most) if job else 0
        pool = sizes.blocks - (sizes.blocks_for(granted) if sizes.train_bytes is None else 0)
        fault = _why_no_fit(shape, work, sizes, pool, least, granted)
        room = capacity.plan(replace(options, max_num_seqs=sys.maxsize), shape).blocks - sizes.blocks + pool
        kv_shortfall, slots = (blocks - room) * block_bytes, sizes.adapter_slots
    except InsufficientMemory as error:
        pool, room, fault, slots = 0, 0, error.cause, 1
        granted = (options.train_memory or 0) // sharers
        kv_shortfall = error.shortfall + (blocks - shape.blocks(work.tokens)) * block_bytes
    slot_bytes = 4 * sharers * max(adapter_floats(each.projections, _lora_rank(shape, options)) for each in shape.ranks)
    shortfalls = kv_shortfall, (least - granted) * sharers, (work.adapters - slots) * slot_bytes

    # Snapshots and blocks that have left a sliding window stay in the prefix cache, as far as the pool has room.
    written = len(shape.windows) * shape.table_width(work.tokens) + shape.slot_blocks + shape.snapshot_blocks
    cached, state = max(0, min(pool, work.sequences * written) - blocks), work.sequences * shape.slot_blocks
    processes: dict[str, Bytes] = {}
    recomputed = None
    for rank, share in enumerate(shape.ranks):
        held = Counter(overheads.worker(shape, rank, shape.layout.size))
        held["kv_in_use"] = (blocks - state) * share.block_bytes
        held["recurrent_state"] = state * share.block_bytes
        held["kv_cached"] = cached * share.block_bytes
        if device == "cpu":  # each tensor's blocks end somewhere in a page
            unused = max(0, pool - blocks - cached) * share.block_bytes
            held["kv_free"] = min(unused, share.layers * usage.page_size())
        held["adapters"] = 4 * work.adapters * adapter_floats(share.projections, _lora_rank(shape, options))
        if job:
            planned = TrainingBudget.planned(job, shape, rank)
            count = planned.recomputed(max(granted, least))
            held.update(planned.state)
            held["activations"] += planned.activations(count)
            held["slack"] = planned.total(count) - planned.activations(count) - sum(planned.state.values())
            recomputed = max(count, recomputed or 0)
        processes[f"rank {rank}"] = dict(+held)
    peak = together(sum(held.values()) for held in processes.values())
    if device == "cpu":
        processes[FRONT] = overheads.front(shape)
        peak += sum(processes[FRONT].values())
    # Room in one pool cannot make up for a shortfall in another.
    touched = sum(held.get("kv_free", 0) + held.get("kv_cached", 0) for held in processes.values())
    margin = -sum(size for size in shortfalls if size > 0) if fault else -kv_shortfall - touched
    memory = options.memory or capacity.default_limit(shape)
    described = shape.name, shape.parameters, shape.quant, shape.kv_dtype, shape.layout, device, work
    kv_tokens = shape.tokens_in(room, work.tokens), shape.tokens_in(blocks, work.tokens)
    return Forecast(*described, memory, usable(memory, peak, margin), peak, processes, *kv_tokens, recomputed, fault)


def usable(memory: int, peak: int, margin: int) -> int:
    """The memory that a workload may take, given the `margin` by which its pools exceed or miss its needs."""
    return max(0, min(memory, peak + margin))


def _lora_rank(shape: ModelShape, options: EngineOptions) -> int:
    return options.max_lora_rank or shape.max_lora_rank


def _why_no_fit(shape: ModelShape, work: Workload, sizes: Capacity, pool: int, least: int, granted: int) -> str | None:
    if granted < least:
        return f"the job needs {mib(least)} on a rank, and training would have {granted >> 20}MiB"
    if sizes.adapter_slots < work.adapters:
        return f"there is room for {sizes.adapter_slots} adapters at once, of {work.adapters}"
    if (held := pool // shape.blocks(work.tokens)) < work.sequences:
        beside = " beside the job" if least and sizes.train_bytes is None else ""
        return f"the KV pool holds {held} of the {work.sequences} requests{beside}, so the rest would wait"
    return None
