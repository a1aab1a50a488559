"""A server at one moment: the reply of `/profile`."""

from msgspec import Struct

from ltserve.profiling.gpus import Gpu
from ltserve.profiling.ledger import Ledger

FORMAT = 1

ACTIVITY = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_tokens",
    "kv_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "training_tokens_total",
    "time_to_first_token_seconds_sum",
    "time_to_first_token_seconds_count",
    "inter_token_latency_seconds_sum",
    "inter_token_latency_seconds_count",
    "e2e_request_latency_seconds_sum",
    "e2e_request_latency_seconds_count",
    "spec_decode_num_draft_tokens_total",
    "spec_decode_num_accepted_tokens_total",
    "worker_restarts_total",
)


class ModelSnapshot(Struct, frozen=True):
    name: str
    ledgers: list[Ledger]  # by rank; none while its workers start
    activity: dict[str, float]  # the samples that ACTIVITY names


class Snapshot(Struct, frozen=True):
    format: int
    time: float  # Unix
    capacity: int  # of each host: the --memory of a lone model, or else the container's limit
    front: Ledger
    models: list[ModelSnapshot]
    gpus: list[Gpu]

    @property
    def ledgers(self) -> dict[str, Ledger]:
        """Each process's ledger, keyed by its title in reports."""
        named = len(self.models) > 1
        ranks = ((f"{model.name} " * named, ledger) for model in self.models for ledger in model.ledgers)
        return {f"{name}rank {ledger.rank}": ledger for name, ledger in ranks} | {self.front.rank: self.front}
