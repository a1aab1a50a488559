"""The parsed options of the commands."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from ltserve.spec.layout import Cluster, Layout
from ltserve.spec.target import DeviceChoice, Precision

Quant = Literal["bf16", "f16", "int8", "fp8", "fp8-block", "nvfp4", "mxfp4"]
SIXTEEN_BIT, FOUR_BIT = ("bf16", "f16"), ("nvfp4", "mxfp4")
KvDtype = Literal["auto", "fp8"]
Speculation = Literal["auto", "off", "ngram"]
MetricsPrefix = Literal["ltserve", "vllm"]
GRPC_PORT = 50051
MAX_NUM_SEQS = 64  # by default, unless the slots of a hybrid model cost too much


class BuildSpec(Struct, frozen=True):
    """What to compile."""

    model: str  # a hub id, a checkpoint folder, a model.py or a package
    revision: str | None = None
    # If None, these two stay as the model has them.
    quant: Quant | None = None
    kv_dtype: KvDtype | None = None
    calibrate: str | None = None  # a text file
    merge: str | None = None  # an adapter's folder
    allow_base_mismatch: bool = False
    max_adapters: int | None = None  # these two only set the defaults for serving the package
    max_lora_rank: int | None = None
    tp: int | None = None  # if None, `tp`, `pp` and `ep` stay as a package has them
    pp: int | None = None
    device: DeviceChoice = "auto"  # "auto" keeps a package's own device, if this machine has it
    cuda_arch: str | None = None
    ep: bool | None = None
    text_only: bool = False  # whether to leave a vision tower out

    def layout(self, old: Layout | None) -> Layout:
        old = old or Layout()
        return Layout(self.tp or old.tp, self.pp or old.pp, old.ep if self.ep is None else self.ep)


class BuildJob(Struct, frozen=True, tag=True):
    """Tells the compiler process to build a package."""

    spec: BuildSpec
    output: str | None  # if None, only report a digest of what would be built


class ExportJob(Struct, frozen=True, tag=True):
    """Tells the compiler process to write the merged model as a checkpoint."""

    spec: BuildSpec
    output: str  # a folder that is absent or empty


class CheckJob(Struct, frozen=True, tag=True):
    """Tells the compiler process to compare a package with the model that it was built from."""

    package: str
    source: BuildSpec
    text: str  # the path of a text file


class OutlineJob(Struct, frozen=True, tag=True):
    """Tells the compiler process to report each model's shape, without loading its weights."""

    specs: list[BuildSpec]
    output: str


class EngineOptions(Struct, frozen=True):
    """A size that is `None` is derived from the container's limits and the model."""

    threads: int | None = None
    memory: int | None = None  # bytes for a host's processes together, or for each GPU
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_waiting: int = 1024
    speculate: Speculation = "auto"
    draft_model: str | None = None
    max_adapters: int | None = None  # these two default to the package's
    max_lora_rank: int | None = None
    train_memory: int | None = None
    train_share: float = 0.5  # training's fraction of the worker's time while requests are running too
    cluster: Cluster | None = None
    host_memory: int = 0  # for evicted KV blocks and adapters
    language_models: int = 1  # how many share the container's memory
    train_precision: Precision = "auto"
    request_timeout: float | None = None  # seconds from admission

    @property
    def used_draft_model(self) -> str | None:
        return self.draft_model if self.speculate == "auto" else None


class ServerOptions(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_names: list[str] = []  # for the models in order; there may be fewer names than models
    chat_template: Path | None = None
    template_date: str | None = None  # ISO 8601: what a chat template sees as today
    api_key: str | None = None
    admin_key: str | None = None
    data_dir: Path | None = None
    adapters: dict[str, Path] = {}
    adapter_dir: Path | None = None
    allow_base_mismatch: bool = False
    grpc_port: int | None = None  # if None, GRPC_PORT, or a free port if that is taken
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    metrics_prefix: MetricsPrefix = "ltserve"
    log_requests: bool = True
    otlp_traces_endpoint: str | None = None
    drain_timeout: float = 25  # leaves time to exit within the 30 s that Kubernetes allows by default
    max_disk: int | None = None
    # Retention periods, in days.
    keep_files: float | None = None
    keep_checkpoints: float | None = None
    keep_responses: float = 30  # as at OpenAI
    allowed_origins: list[str] = []
    allowed_hosts: list[str] = []
    allowed_media_domains: list[str] = []
