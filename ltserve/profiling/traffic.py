"""Forecasts the bytes that a distributed job's ranks send in a step, and the share of its time that this takes.

The time assumes one kind of link, and that no transfer overlaps with compute. So the share is an upper bound.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from ltserve.profiling.budget import JobSize, head_rows, passes_per_command
from ltserve.profiling.forecast import Traffic, Workload
from ltserve.profiling.shape import ModelShape, expert_values
from ltserve.spec.layout import WIRE_BLOCK, is_summed_in_slices

KINDS = "tp", "pp", "cp", "ep", "dp"
_WIRE_BYTES = {None: 4.0, "bf16": 2.0, "fp8": 1 + 4 / WIRE_BLOCK}


def of_step(shape: ModelShape, job: JobSize, work: Workload, recomputed: int) -> Traffic:
    """Without `work.step_tokens`, the step is the one that `--measure` runs."""
    parallelism, layout = job.parallelism, shape.layout
    own = work.step_tokens / parallelism.dp if work.step_tokens else (1 + layout.pp) * job.tokens
    passes = math.ceil(own / job.tokens)
    spread, sent = shape.with_experts_spread(parallelism), Counter[str]()
    ranks = [
        _RankStep(spread, job, rank, passes, own / passes / parallelism.cp, recomputed) for rank in range(layout.size)
    ]
    for rank in ranks:
        rank.count(shape.expert_ranks(parallelism))
        sent.update(rank.sent)
    seconds = share = None
    if link := work.link:
        waits = [sum(rank.sent.values()) / link.bandwidth + rank.hops * link.latency for rank in ranks]
        times = [
            rank.flops(work.train_tokens or 0) / link.flops + wait for rank, wait in zip(ranks, waits, strict=True)
        ]
        together = min(passes, passes_per_command(layout, parallelism))
        seconds = max(times) * (1 + (layout.pp - 1) / together)  # with the pipeline's bubble
        share = waits[times.index(max(times))] / seconds
    return Traffic(layout, parallelism, {kind: round(sent[kind] / layout.size) for kind in KINDS}, seconds, share)


@dataclass
class _RankStep:
    shape: ModelShape
    job: JobSize
    rank: int
    passes: int
    tokens: float  # this rank's, in a pass
    recomputed: int
    sent: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    hops: float = 0  # messages that must wait for each other

    @property
    def _forwards(self) -> float:
        """How often the average block runs forward in a pass."""
        return 1 + min(1, self.recomputed / max(1, self.shape.ranks[self.rank].layers))

    def flops(self, length: int) -> float:
        share, shape = self.shape.ranks[self.rank], self.shape
        assert share.exchanges
        splitting = shape.layout.tp if shape.layout.ep else 1
        weights = sum(
            p.inputs * p.outputs * p.uses / (splitting if p.kind == "experts" else 1) for p in share.projections
        )
        head = (
            shape.vocab_size
            * shape.hidden_size
            / shape.layout.tp
            * (shape.layout.stage(self.rank) == shape.layout.pp - 1)
        )
        scores = sum(each.by_head for each in share.exchanges.mixers if each.circulated) * length / 2
        backward = 2 if self.job.full else 1
        each = weights * (self._forwards + backward) + head * (1 + backward) + scores * (self._forwards + 2.5)
        return 2 * each * self.tokens * self.passes

    def count(self, expert_ranks: int) -> None:
        self._count_model_parallel()
        self._count_tokens(expert_ranks)
        (self._count_weights if self.job.full else self._count_adapter)(expert_ranks)

    def _gather(self, kind: str, size: float, ranks: int, times: float = 1) -> None:
        """An all-gather or a reduce-scatter of `size` bytes in all. An all-to-all moves as much."""
        self.sent[kind] += times * size * (ranks - 1) / ranks
        self.hops += times * (ranks - 1)

    def _sum(self, kind: str, size: float, ranks: int, times: float = 1) -> None:
        if is_summed_in_slices(int(size), ranks):
            self._gather(kind, size, ranks, 2 * times)
        else:
            self._gather(kind, size * ranks, ranks, times)

    def _count_model_parallel(self) -> None:
        layout, exchanges, width = self.shape.layout, self.shape.ranks[self.rank].exchanges, self.shape.hidden_size
        assert exchanges
        first, last = layout.stage(self.rank) == 0, layout.stage(self.rank) == layout.pp - 1
        # The embedding has a sum too. Under an adapter, the first block's input needs no gradient.
        times = [*((each, (1 + self._forwards) / 2) for each in exchanges.sums), (width, first * self.job.full)]
        for each, count in times:
            if exchanges.splits_tokens:
                self._gather("tp", 4 * self.tokens * each, layout.tp, 2 * count * self.passes)
            else:
                self._sum("tp", 4 * self.tokens * each, layout.tp, count * self.passes)
        rows = head_rows(self.shape.vocab_size, self.shape.target, self.job.full)
        chunks = math.ceil(self.tokens / rows)
        if exchanges.splits_tokens:
            self._gather("tp", 4 * self.tokens * width, layout.tp, 2 * last * self.passes)
        else:
            self._sum("tp", 4 * self.tokens * width / chunks, layout.tp, last * chunks * self.passes)
        self._gather("tp", 3 * 4 * self.tokens * layout.tp, layout.tp, last * self.passes)  # for the softmax
        sends = self.passes * (2 - first - last)
        self.sent["pp"] += sends * 4 * self.tokens * 2 * width / (layout.tp if exchanges.splits_tokens else 1)
        self.hops += sends

    def _count_tokens(self, expert_ranks: int) -> None:
        exchanges, cp = self.shape.ranks[self.rank].exchanges, self.job.parallelism.cp
        assert exchanges
        ways, size = self.passes * (self._forwards + 1), 4 * self.tokens
        for each in exchanges.mixers if cp > 1 else ():
            if self.job.parallelism.exchanges_heads(bool(self.shape.slot_blocks)):
                self._gather("cp", size * (each.by_head + each.shared * max(1, cp / each.groups)) / 2, cp, 2 * ways)
            else:  # the gradients of the keys and values go all the way round
                hops = ways * (cp - 1) + self.passes * cp
                self.sent["cp"], self.hops = self.sent["cp"] + hops * size * each.circulated, self.hops + hops
        for width in exchanges.dispatched:
            self._gather("ep", size * width / self.shape.layout.tp, expert_ranks, 2 * ways)

    def _count_weights(self, expert_ranks: int) -> None:
        parallelism, share = self.job.parallelism, self.shape.ranks[self.rank]
        (blocks, outer), ranks, stage = self.shape.matrix_values(self.rank), parallelism.dp_cp_size, parallelism.shard
        experts, gradient = expert_values(share.projections) * (expert_ranks > 1), _WIRE_BYTES[parallelism.wire]
        weight, each_pass = min(2, gradient), stage in ("gradients", "weights")
        layers, blocks = max(1, share.layers), blocks - experts
        gathers = self.passes * (self._forwards + 1) if stage == "weights" else 1
        for values, copies, sums, gathered, times in (
            (blocks / layers, ranks, layers * (self.passes if each_pass else 1), weight, layers * gathers),
            (outer, ranks, self._commands if each_pass else 1, 2, self._commands if stage == "weights" else 1),
            (experts, ranks // expert_ranks, 1, weight, 1),
        ):
            self._gather("dp", values * gradient, copies, sums)
            self._gather("dp", values * (gathered if stage else gradient), copies, times)
        if self.shape.tied and self.shape.layout.pp > 1:
            self._gather("pp", 4 * outer / (ranks if stage else 1), 2, 2)

    def _count_adapter(self, expert_ranks: int) -> None:
        parallelism, share, layout = self.job.parallelism, self.shape.ranks[self.rank], self.shape.layout
        ranks, floats = parallelism.dp_cp_size, self.job.floats
        self._sum("tp" if layout.tp > 1 else "pp", 4 * floats, layout.size)
        self._gather("dp", floats * _WIRE_BYTES[parallelism.wire], ranks, 2)
        self._gather("dp", 4 * floats, ranks, 2 * bool(parallelism.shard))
        if parallelism.shard == "weights":
            (blocks, outer), layers = self.shape.matrix_values(self.rank), max(1, share.layers)
            blocks -= expert_values(share.projections) * (expert_ranks > 1)
            each = (share.weight_bytes - share.spread_bytes) / (blocks + outer)
            self._gather("dp", each * blocks / layers, ranks, layers * self.passes * (self._forwards + 1))
            self._gather("dp", each * outer, ranks, self._commands)

    @property
    def _commands(self) -> int:
        return math.ceil(self.passes / passes_per_command(self.shape.layout, self.job.parallelism))
