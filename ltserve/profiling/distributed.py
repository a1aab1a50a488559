"""Forecasts the memory and the traffic of a distributed `lt-tune` job. CPU ranks are taken to be on one host."""

from collections import Counter

from msgspec.structs import replace

from ltserve.profiling import budget, capacity, overheads, traffic
from ltserve.profiling.budget import JobSize, Shortfall, TrainingBudget
from ltserve.profiling.forecast import Forecast, Workload, usable
from ltserve.profiling.shape import ModelShape, adapter_floats, expert_values
from ltserve.spec.memory import Bytes
from ltserve.spec.options import EngineOptions


def forecast(shape: ModelShape, options: EngineOptions, work: Workload) -> Forecast:
    parallelism, size, gpu = work.parallelism, shape.layout.size, bool(shape.target.arch)
    assert parallelism and work.train_tokens
    tokens = work.train_tokens + budget.microbatch_extra_tokens(shape, parallelism, work.full)
    job = JobSize(adapter_floats(shape.projections, work.train_rank), tokens, full=work.full, parallelism=parallelism)
    granted = capacity.distributed_train_bytes(
        shape, parallelism, parallelism.dp_cp_size * size, options, full=work.full
    )
    whole, shape = shape, shape.with_experts_spread(parallelism)
    processes: dict[str, Bytes] = {}
    recomputed, fault, margins = 0, None, []
    for rank in range(parallelism.dp_cp_size * size):
        planned, share = TrainingBudget.planned(job, shape, rank % size), shape.ranks[rank % size]
        try:
            count = planned.recomputed(granted)
        except Shortfall as error:
            count, fault = planned.recomputed(error.needs), fault or str(error)
        margins.append(granted - planned.total(count))
        held = Counter(planned.state)
        held["activations"] = planned.activations(count)
        held["slack"] = int(held["activations"] * budget.GAPS)
        if not work.full:
            held["weights"] = share.frozen_bytes(parallelism)
            held["activations"] += _gathered(shape, rank % size) * (parallelism.shard == "weights")
        held["runtime"] = overheads.CUDA_RUNTIME if gpu else overheads.RANK_RUNTIME
        held["libraries"] = 0 if gpu else overheads.RANK_LIBRARIES // (parallelism.dp_cp_size * size)
        processes[f"rank {rank}"], recomputed = dict(+held), max(recomputed, count)
    totals = [sum(held.values()) for held in processes.values()]
    peak, memory = max(totals) if gpu else sum(totals), options.memory or capacity.default_limit(shape)
    if fault:  # one rank cannot use what another has left
        margins = [margin for margin in margins if margin < 0]
    elif peak > memory:  # ranks take what --train-memory grants, whether or not it is there
        remedy = "raise --memory" if options.train_memory is None else "lower --train-memory, or raise --memory"
        fault = f"the job would take more memory than there is; {remedy}"
    limit = usable(memory, peak, min(margins) if gpu else sum(margins))
    sent = replace(traffic.of_step(whole, job, work, recomputed), peak=peak, fits=not fault)
    described = shape.name, shape.parameters, shape.quant, shape.kv_dtype, shape.layout, shape.target.device, work
    return Forecast(*described, memory, limit, peak, processes, 0, 0, recomputed, fault, traffic=[sent])


def fastest(shapes: list[ModelShape], options: EngineOptions, work: Workload, ranks: int) -> Forecast:
    """Plans each shape's layout on `ranks` ranks. Returns the fastest that fits, with the traffic of them all."""
    assert work.parallelism and work.train_tokens
    tokens = work.train_tokens + budget.microbatch_extra_tokens(shapes[0], work.parallelism, work.full)
    work, plans = replace(work, step_tokens=work.step_tokens or ranks * tokens), []
    for shape in shapes:
        assert work.parallelism
        parallelism = replace(work.parallelism, dp=ranks // work.parallelism.cp // shape.layout.size)
        plans.append(forecast(shape, options, replace(work, parallelism=parallelism)))
    plans.sort(key=lambda plan: (plan.peak if plan.fault else 0, plan.traffic[0].seconds))
    return replace(plans[0], traffic=[plan.traffic[0] for plan in plans])


def _gathered(shape: ModelShape, rank: int) -> int:
    """The bytes of frozen weights that a pass gathers at once: the embedding and the head, a block and the next."""
    share, (blocks, outer) = shape.ranks[rank], shape.matrix_values(rank)
    blocks -= expert_values(share.projections) * bool(share.spread_bytes)
    return (share.weight_bytes - share.spread_bytes) * (outer + 2 * blocks // max(1, share.layers)) // (outer + blocks)
