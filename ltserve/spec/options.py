"""What the commands' options become."""

from pathlib import Path

from msgspec import Struct


class BuildSpec(Struct, frozen=True):
    """What to compile."""

    model: str  # a hub id, a checkpoint folder, a model.py or a package
    revision: str | None = None


class BuildJob(Struct, frozen=True):
    """The compiler process's orders."""

    spec: BuildSpec
    output: str | None  # without one, it only reports a digest of what it would build


class EngineOptions(Struct, frozen=True):
    """`None` is sized from the container's limits and the model."""

    threads: int | None = None
    memory: int | None = None  # bytes for the worker: weights, KV pool and runtime
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_waiting: int = 1024


class ServerOptions(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    chat_template: Path | None = None
    template_date: str | None = None  # ISO 8601: what a chat template sees as today
    api_key: str | None = None
