"""The handshake and heartbeats between the front process and the other hosts.

Each side proves that it knows the secret with an HMAC of the other's nonce. The secret itself is never sent.
"""

import hmac
from typing import Literal

from msgspec import Struct

from ltserve.spec.step import WorkerSpec

HANDSHAKE_BYTES = 4096  # the most that is read from a peer before it is authenticated
HANDSHAKE_SECONDS = 5
HEARTBEAT_SECONDS, SILENCE_SECONDS = 1, 6


class Challenge(Struct, frozen=True, array_like=True, tag=True):
    nonce: bytes


class Hello(Struct, frozen=True, array_like=True, tag=True):
    host: int
    hosts: int
    model_digest: str
    nonce: bytes
    proof: bytes


class Assignment(Struct, frozen=True, array_like=True, tag=True):
    spec: WorkerSpec
    proof: bytes


class DiskWait(Struct, frozen=True, array_like=True, tag=True):
    """A worker tells its host that it begins, or has ended, work that may block on the disk."""

    waiting: bool


class Activity(Struct, frozen=True, array_like=True):
    """What a host sees of one worker, from which the supervisor tells a slow worker from a frozen one."""

    cpu_seconds: float = 0
    # "stopped": by a signal. "disk": it has announced a `DiskWait`. "blocked": the kernel has it wait for I/O.
    state: Literal["running", "stopped", "disk", "blocked"] = "running"


class Heartbeat(Struct, frozen=True, array_like=True, tag=True):
    """Sent by each other host and echoed by the front process, so that either side notices a cut link."""

    activity: list[Activity]
    training_error: str | None  # from a training command that only some of the host's ranks have answered


class Shutdown(Struct, frozen=True, array_like=True, tag=True):
    error: str | None = None


def proof(secret: str, role: str, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), role.encode() + b"\0" + nonce, "sha256")
