"""Prometheus metrics, under the names that vLLM's dashboards and routers expect."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily

from ltserve.monitoring.versions import VersionMetrics
from ltserve.spec.request import Output, Request
from ltserve.spec.step import StepPlan, StepResult

_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_COUNTS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_IMAGE_COUNTERS = (
    ("mm_cache_queries", "Images looked up in the cache of embeddings."),
    ("mm_cache_hits", "Images found in the cache of embeddings."),
    ("image_tiles", "Tiles of images that the vision tower has encoded."),
)


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_tokens: int
    kv_usage: float
    step_tokens: int
    borrowed_bytes: int
    preemptions: int
    restored_tokens: int
    state_bytes: int
    snapshots: int
    reclaims: int
    images: tuple[int, int, int] | None  # looked up in the cache, found there, and tiles encoded; None without a tower


@dataclass(slots=True)
class Timeline:
    """When one request reached each stage, on the monotonic clock."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float | None = None
    first_output: float | None = None
    last_output: float = 0
    tokens: int = 0
    preemptions: int = 0
    training: float = 0  # seconds for which a job had the worker while the request was waiting or running

    def seconds(self) -> dict[str, float]:
        """The time in each stage. A stage that has not ended counts until now."""
        now = time.monotonic()
        scheduled, first = self.scheduled or now, self.first_output or now
        stages = {"queue": scheduled - self.arrived, "prefill": first - scheduled, "training": self.training}
        return stages | {"decode": self.last_output - first if self.first_output else 0}


class _CommonMetrics:
    """The metrics that every kind of model has."""

    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self._registry = CollectorRegistry()
        self._gauge("num_requests_running", "Requests being computed.").set_function(running)
        self._gauge("num_requests_waiting", "Requests in the queue.").set_function(waiting)
        self._finished = self._counter("request_success", "Requests finished, by finish reason.", "finished_reason")
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(reason)
        self._restarts = self._counter("worker_restarts", "Restarts of workers that crashed or hung.")
        self._total = self._histogram("e2e_request_latency_seconds", "Seconds from a request's arrival to its end.")

    def worker_crashed(self) -> None:
        self._restarts.inc()

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def values(self, names: Sequence[str]) -> dict[str, float]:
        """The current values of the named samples. One that this kind of model does not have is zero."""
        found = {sample.name: sample.value for family in self._registry.collect() for sample in family.samples}
        return {name: found.get(name, 0) for name in names}

    def _counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(name, help_text, labels, registry=self._registry)

    def _gauge(self, name: str, help_text: str, *labels: str) -> Gauge:
        return Gauge(name, help_text, labels, registry=self._registry)

    def _histogram(self, name: str, help_text: str) -> Histogram:
        buckets: Sequence[float] = _SECONDS if name.endswith("_seconds") else _COUNTS
        return Histogram(name, help_text, buckets=buckets, registry=self._registry)


class BatchMetrics(_CommonMetrics):
    def __init__(self, load: Callable[[], tuple[int, int]]) -> None:
        super().__init__(lambda: load()[0], lambda: load()[1])
        self.dispatched = self._histogram("batch_size", "Rows in a batch, or tokens for an encoder.").observe
        self.encoded = self._counter("prompt_tokens", "Prompt tokens processed.").inc

    def finished(self, reason: str, seconds: float) -> None:
        self._finished.labels(reason).inc()
        if reason == "stop":
            self._total.observe(seconds)


class Metrics(_CommonMetrics):
    def __init__(self, load: Callable[[], Load], *, block_size: int, blocks: int) -> None:
        super().__init__(lambda: load().running, lambda: load().waiting)
        self._load, self.versions = load, VersionMetrics(self._registry, _SECONDS)
        counter, gauge, histogram = self._counter, self._gauge, self._histogram
        gauge("kv_cache_usage_perc", "Share of KV blocks in use, 0 to 1.").set_function(lambda: load().kv_usage)
        info = gauge("cache_config_info", "Always 1. Its labels describe the KV cache.", "block_size", "num_gpu_blocks")
        info.labels(block_size, blocks).set(1)
        gauge("kv_cache_tokens", "Tokens that the KV cache can hold now.").set_function(lambda: load().kv_tokens)
        budget = gauge("step_token_budget", "Most tokens in a step. It is halved whenever a step runs out of memory.")
        budget.set_function(lambda: load().step_tokens)
        gauge("training_borrowed_bytes", "KV cache bytes lent to a job.").set_function(lambda: load().borrowed_bytes)
        state = gauge("recurrent_state_bytes", "Bytes of the cache that hold running requests' recurrent state.")
        state.set_function(lambda: load().state_bytes)
        self.adapter_loads = {"disk": 0, "host": 0}
        self.expert_load: dict[int, list[int]] = {}
        self.worker_out_of_memory = counter("out_of_memory", "Workers that ran out of memory.").inc
        self._training_steps = counter("training_steps", "Optimizer steps taken by fine-tuning jobs.")
        self._training_tokens = counter("training_tokens", "Tokens that fine-tuning jobs have trained on.")
        self._training_loss = gauge("training_loss", "Loss of the latest training step.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens processed.")
        self._cached_tokens = counter("prompt_tokens_cached", "Prompt tokens served from the prefix cache.")
        self._cache_queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._drafts = counter("spec_decode_num_drafts", "Drafts proposed by speculative decoding.")
        self._draft_tokens = counter("spec_decode_num_draft_tokens", "Draft tokens proposed.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._accepted_at = counter(
            "spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by position in the draft.", "position"
        )
        self._model_tokens = counter("spec_decode_num_draft_model_tokens", "Tokens that the draft model computed.")
        self._kernel_seconds = counter("kernel_seconds", "Seconds that steps spent inside the kernels.")
        self._step_tokens = histogram("iteration_tokens_total", "Tokens processed in each engine step.")
        self._to_first = histogram("time_to_first_token_seconds", "Seconds from arrival to the first token.")
        self._between = histogram("inter_token_latency_seconds", "Seconds between a request's consecutive tokens.")
        self._per_token = histogram("request_time_per_output_token_seconds", "A request's mean seconds per token.")
        self._queue = histogram("request_queue_time_seconds", "Seconds from a request's arrival to its first step.")
        self._inference = histogram("request_inference_time_seconds", "Seconds from a request's first step to its end.")
        self._prefill = histogram("request_prefill_time_seconds", "Seconds from the first step to the first token.")
        self._decode = histogram("request_decode_time_seconds", "Seconds from a request's first token to its last.")
        self._prompt_length = histogram("request_prompt_tokens", "Prompt tokens in each request.")
        self._output_length = histogram("request_generation_tokens", "Tokens generated for each request.")
        self._max_tokens = histogram("request_params_max_tokens", "The max_tokens parameter of each request.")

    def scheduled(self, timeline: Timeline) -> None:
        if timeline.scheduled is None:
            timeline.scheduled = time.monotonic()
            self._queue.observe(timeline.scheduled - timeline.arrived)

    def stepped(self, plan: StepPlan, result: StepResult) -> None:
        if plan.chunks:
            self._step_tokens.observe(sum(len(chunk.tokens) for chunk in plan.chunks))
        for draft in result.drafts:
            self._model_tokens.inc(len(draft.tokens))
        self._kernel_seconds.inc(result.kernel_seconds)
        for chunk, outcome in zip(plan.chunks, result.chunks, strict=True):
            if chunk.sample and chunk.sample.draft and outcome.finite:
                self._drafts.inc()
                self._draft_tokens.inc(chunk.sample.draft)
                self._accepted.inc(len(outcome.tokens) - 1)
                for position in range(len(outcome.tokens) - 1):
                    self._accepted_at.labels(position).inc()

    def produced(self, timeline: Timeline, request: Request, output: Output) -> None:
        now = time.monotonic()
        if timeline.first_output is None:
            timeline.first_output = now
            self._to_first.observe(now - timeline.arrived)
            for queries, hits in (self._prompt_tokens, self._cached_tokens), (self._cache_queries, self._cache_hits):
                queries.inc(len(request.prompt))
                hits.inc(output.cached_tokens)
        else:
            self._between.observe(now - timeline.last_output)
        timeline.last_output = now
        timeline.tokens += len(output.tokens)
        self._generation_tokens.inc(len(output.tokens))

    def finished(self, timeline: Timeline, request: Request, reason: str) -> None:
        self._finished.labels(reason).inc()
        if reason in ("abort", "error") or timeline.scheduled is None or timeline.first_output is None:
            return
        decoding = timeline.last_output - timeline.first_output
        self._total.observe(timeline.last_output - timeline.arrived)
        self._inference.observe(timeline.last_output - timeline.scheduled)
        self._prefill.observe(timeline.first_output - timeline.scheduled)
        self._decode.observe(decoding)
        if timeline.tokens > 1:
            self._per_token.observe(decoding / (timeline.tokens - 1))
        self._prompt_length.observe(len(request.prompt))
        self._output_length.observe(timeline.tokens)
        self._max_tokens.observe(request.max_tokens)

    def trained(self, tokens: int, loss: float) -> None:
        self._training_steps.inc()
        self._training_tokens.inc(tokens)
        self._training_loss.set(loss)

    def families(self) -> list[Metric]:
        load = self._load()
        loads = CounterMetricFamily("adapter_loads", "Adapters loaded into a slot, by source.", labels=["source"])
        for source, count in self.adapter_loads.items():
            loads.add_metric([source], count)
        experts = CounterMetricFamily("expert_tokens", "Tokens routed to each expert.", labels=["layer", "expert"])
        for layer, counts in self.expert_load.items():
            for expert, count in enumerate(counts):
                experts.add_metric([str(layer), str(expert)], count)
        return [
            experts,
            *super().families(),
            CounterMetricFamily("num_preemptions", "Requests sent back to the queue for lack of KV.", load.preemptions),
            CounterMetricFamily("host_cache_hits", "Tokens whose KV was restored from RAM.", load.restored_tokens),
            CounterMetricFamily("training_recalls", "Times that requests reclaimed memory from a job.", load.reclaims),
            CounterMetricFamily("state_snapshots", "Snapshots of recurrent state put in the cache.", load.snapshots),
            loads,
            *(
                CounterMetricFamily(*each, count)
                for each, count in zip(_IMAGE_COUNTERS, load.images or (), strict=False)
            ),
        ]
