"""Estimates a job's time on this CPU before anything is compiled, from its FLOPs and the measured speed of a matmul."""

import time

import numpy as np

from ltserve.finetuning.plan import JobPlan
from ltserve.host import limits
from ltserve.spec.training import PackedSequence, input_tokens

SAMPLED_STEPS = 16
EFFICIENCY = 1.1  # a training step's FLOP rate over that of NumPy's float32 matmul, as measured on Zen 5


def seconds(plan: JobPlan, threads: int | None) -> float:
    recipe, data = plan.recipe, plan.data
    steps = range(1, min(plan.steps, SAMPLED_STEPS) + 1)
    rows = [row for step in steps for microbatch in plan.microbatches(plan.batch(step)) for row in microbatch]
    if recipe.rewards:  # as if every sample ran to its limit
        added = recipe.rewards.samples * recipe.rewards.max_tokens
        rows = [PackedSequence([*row.tokens, *[0] * added], list(range(added)), 0) for row in rows]
    forward = _forward_flops(plan, rows) / len(steps)
    passes = 2 + recipe.full + bool(recipe.rewards) + recipe.has_reference / (1 if recipe.rewards else recipe.n_epochs)
    flops = forward * plan.steps * passes
    if data.validation:
        validations = 1 + plan.steps // recipe.checkpoint_steps
        flops += forward * len(data.validation.examples) / recipe.batch_size * validations
    return flops / (EFFICIENCY * _matmul_flops() * min(1, (threads or limits.cores()) / limits.cores()))


def describe(duration: float) -> str:
    if duration < 90:
        return f"{max(1, round(duration))} s"
    return f"{round(duration / 60)} min" if duration < 5400 else f"{duration / 3600:.1f} h"


def _forward_flops(plan: JobPlan, rows: list[PackedSequence]) -> float:
    model = plan.base_model.shape
    blocks = input_tokens(rows) * sum(each.uses * each.inputs * each.outputs for each in model.projections)
    head = sum(len(row.label_positions) for row in rows) * model.vocab_size * model.hidden_size
    layers = sum(rank.layers for rank in model.ranks) // model.layout.tp
    attention = sum(row.num_inputs * (len(row.tokens) + row.shared) for row in rows) * model.hidden_size * layers
    return 2.0 * (blocks + head + 2 * attention)  # attention's backward pass costs more than a matmul's


def _matmul_flops(size: int = 1024) -> float:
    """The FLOPs a second of all cores, at best in a few tries."""
    matrix, best = np.ones((size, size), np.float32), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
