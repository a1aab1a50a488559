"""What the front process and another host say to each other, around the steps that pass between them.

Each proves that it knows the secret, on a nonce of the other's. The secret itself is never sent.
"""

import hmac
from typing import Literal

from msgspec import Struct

from ltserve.spec.step import WorkerSpec

GREETING_BYTES = 4096  # the most that is read from a peer before it has proved itself
GREETING_SECONDS = 5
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
    """The front process answers each, so that either side notices a cut link."""

    activity: list[Activity]
    fault: str | None  # of a training order that only some of its ranks have answered


class Shutdown(Struct, frozen=True, array_like=True, tag=True):
    fault: str | None = None


def proof(secret: str, role: str, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), role.encode() + b"\0" + nonce, "sha256")
