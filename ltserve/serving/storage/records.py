"""The rows of the data folder's database. They are stored as JSON, so a new field needs only a default."""

import random
from typing import Any, Literal

from msgspec import Struct

from ltserve.host.files import digest
from ltserve.spec.training import Method, Recipe, Settings

Status = Literal["validating_files", "queued", "running", "paused", "succeeded", "failed", "cancelled"]
ENDED = ("succeeded", "failed", "cancelled")


class FileRecord(Struct, frozen=True):
    id: str
    created_at: int
    filename: str  # only a label; never used as a path
    bytes: int
    purpose: str
    path: str  # within the data folder
    model: str | None = None  # the model that this file is a part of
    sha256: str | None = None  # an adapter's own files are checked by its digest instead
    expires_at: int | None = None  # as its upload asked; --keep-files may end it sooner


class AdapterRecord(Struct, frozen=True):
    """A name and the adapter version that it points to."""

    id: str
    created_at: int
    digest: str  # empty if the name points to the base model
    base_digest: str  # of the base model that it was trained on, or else first loaded on
    rank: int
    job: str | None = None
    loaded: bool = True  # an unloaded adapter's record is kept only if a job made it or --adapter named it
    replaces: str | None = None  # the digest that --adapter gave this name, which a restart must not bring back
    version: int | None = None  # in the name's history, if it has one
    canary: "AdapterRecord | None" = None
    share: float = 0  # the fraction of requests that go to the canary
    changed_at: int = 0  # the history's `changed_at` when this server last followed it
    adapter_dir: str | None = None  # the URI of the shared folder that has that history

    @property
    def digests(self) -> set[str]:
        return {model.digest for model in (self, self.canary) if model and model.digest}

    def for_user(self, user: str) -> "AdapterRecord":
        """Picks the live version or the canary, alike on every replica. A user keeps the canary as its share grows."""
        if not self.canary:
            return self
        draw = int(digest(self.canary.digest, user)[:12], 16) / 16**12 if user else random.random()
        return self.canary if draw < self.share else self


class CheckpointRecord(Struct, frozen=True):
    id: str
    created_at: int
    step: int
    model: str
    metrics: dict[str, float]
    files: list[str]


class JobError(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None


class JobRecord(Struct, frozen=True):
    id: str
    created_at: int
    model: str
    base_digest: str
    start: str | None  # the digest of the adapter that training starts from, if `model` is one
    training_file: str
    validation_file: str | None
    method: Method
    settings: Settings
    seed: int
    name: str  # of the fine-tuned model
    metadata: dict[str, str] | None
    status: Status = "validating_files"
    recipe: Recipe | None = None
    checkpoints: list[CheckpointRecord] = []
    digests: list[str] = []  # of every adapter that the job has made
    result_files: list[str] = []
    trained_tokens: int | None = None
    finished_at: int | None = None
    error: JobError | None = None


BatchStatus = Literal[
    "validating", "failed", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"
]
BATCH_ENDED = ("failed", "completed", "expired", "cancelled")


class LineError(Struct, frozen=True):
    code: str
    message: str
    line: int | None = None


class BatchRecord(Struct, frozen=True):
    id: str
    created_at: int
    endpoint: str
    input_file: str
    metadata: dict[str, str] | None
    status: BatchStatus = "validating"
    reached: dict[BatchStatus, int] = {}  # when it entered each status
    total: int = 0
    completed: int = 0  # this and `failed` are stored at the end; until then the `answers` table has them
    failed: int = 0
    faults: list[LineError] = []
    output_file: str | None = None
    error_file: str | None = None


class EventRecord(Struct, frozen=True):
    id: str
    created_at: int
    level: Literal["info", "warn", "error"]
    message: str
    data: dict[str, Any] | None = None
