"""Starts a fine-tuning job on a server, and follows it to its end."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from ltserve.clients.http import ConnectionFailed, ErrorReply, FileObject, HttpClient, Page
from ltserve.clients.terminal import escape_controls
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import ServedMethod, Settings

JOBS = "/v1/fine_tuning/jobs"
ALL_JOBS = f"{JOBS}?limit=10000"
POLL_SECONDS = 0.5
RESTART_SECONDS = 300  # a job outlives its server's restart, so it is followed through one
_STEP_LINES = 20


class _Error(Struct):
    message: str


class _Job(Struct):
    id: str
    status: str
    fine_tuned_model: str | None = None
    error: _Error | None = None


class _Event(Struct):
    id: str
    level: str
    message: str
    data: dict[str, Any] = {}


async def start(
    http: HttpClient,
    model: str | None,
    training: Path,
    validation: Path | None,
    method: ServedMethod | None,
    settings: Settings,
    seed: int,
) -> str:
    """Uploads the files, and returns the new job's id. `model` is by default the server's first language model."""
    served = await http.models()
    if not (model := model or next((each.id for each in served if each.kind == "language"), None)):
        raise LtserveError(f"{http.url} serves no language model, or is not an ltserve server")
    given = {name: value for name, value in msgspec.structs.asdict(settings).items() if value is not None}
    body = {"model": model, "method": {"type": method or "supervised"}, "hyperparameters": given, "seed": seed}
    uploaded: dict[str, str] = {}
    try:
        for field, path in ("training_file", training), ("validation_file", validation):
            if path:
                uploaded[field] = await _upload(http, path)
        return (await http.json(_Job, "POST", JOBS, json=body | uploaded)).id
    except ErrorReply:
        for file in uploaded.values():  # no job uses them, and they hold users' text
            with suppress(LtserveError):
                await http.read("DELETE", f"/v1/files/{quote(file, safe='')}")
        raise


async def follow(http: HttpClient, job_id: str) -> str:
    """Shows the job's events until it ends, and returns the model that it made."""
    path, seen, last_reply = f"{JOBS}/{quote(job_id, safe='')}", set[str](), time.monotonic()
    while True:
        try:
            job = await http.json(_Job, "GET", path)
            events = await _unseen_events(http, path, seen)
        except (ConnectionFailed, ErrorReply) as error:
            is_restart = isinstance(error, ConnectionFailed) or error.status in (502, 503)
            if not is_restart or time.monotonic() - last_reply > RESTART_SECONDS:
                raise LtserveError(f"lost sight of {job_id}, which `lt-admin jobs` lists: {error}") from None
        else:
            last_reply = time.monotonic()
            seen.update(event.id for event in events)
            for line in _lines(events):
                print(line, file=sys.stderr)
            if job.fine_tuned_model:
                return escape_controls(job.fine_tuned_model)
            if job.error:
                raise LtserveError(escape_controls(job.error.message, keep="\n"))
            if job.status in ("cancelled", "paused"):
                raise LtserveError(f"{job_id} was {job.status}")
        await asyncio.sleep(POLL_SECONDS)


async def _upload(http: HttpClient, path: Path) -> str:
    with path.open("rb") as file:
        form = {"files": {"file": (path.name, file)}, "data": {"purpose": "fine-tune"}}
        return (await http.json(FileObject, "POST", "/v1/files", **form)).id


async def _unseen_events(http: HttpClient, path: str, seen: set[str]) -> list[_Event]:
    """Oldest first."""
    found: list[_Event] = []
    while True:
        after = {"after": found[-1].id} if found else {}
        page = await http.json(Page[_Event], "GET", f"{path}/events", params=after)
        found += (unseen := [event for event in page.data if event.id not in seen])
        if not (unseen and page.has_more and unseen[-1] is page.data[-1]):
            return found[::-1]


def _lines(events: list[_Event]) -> Iterator[str]:
    """Leaves out most steps, and an error, which the caller raises."""
    for event in events:
        every = max(1, event.data.get("total_steps", 0) // _STEP_LINES)
        if event.level != "error" and event.data.get("step", 0) % every == 0:
            yield "Warning: " * (event.level == "warn") + escape_controls(event.message, keep="\n")
