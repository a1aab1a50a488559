"""Runs a check's parts as processes with deadlines, and keeps their results, so that a later command can go on."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ltserve.host.files import write_file

MIN_SECONDS = 20  # no part starts with less time than this


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Sequence[object]  # for `python -m`
    limit: float  # in seconds. Past it the part has failed; one that only the command's end stops will run again
    needs: str | None = None  # a part of an earlier stage
    env: dict[str, str] = field(default_factory=dict)


class Progress:
    """The parts that have ended, and their figures. Those of another `version` of the code are dropped."""

    def __init__(self, folder: Path, version: str) -> None:
        self._folder, self._version, self._lock = folder, version, threading.Lock()
        saved = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self.ended: dict[str, dict[str, Any]] = saved["ended"] if saved.get("version") == version else {}

    @property
    def _path(self) -> Path:
        return self._folder / "progress.json"

    @property
    def figures(self) -> dict[str, Any]:
        return {name: value for result in self.ended.values() for name, value in result["figures"].items()}

    def passed(self, name: str) -> bool:
        return name in self.ended and not self.ended[name]["error"]

    def run(self, stages: Sequence[Sequence[Part]], seconds: float, report: Callable[[], None]) -> None:
        """Runs the stages in order, and each one's parts together. Calls `report` whenever a part has ended."""
        deadline = time.monotonic() + seconds
        for stage in stages:
            due = [
                part for part in stage if part.name not in self.ended and (not part.needs or self.passed(part.needs))
            ]
            if deadline - time.monotonic() >= MIN_SECONDS:
                with ThreadPoolExecutor(len(stage) or 1) as pool:
                    list(pool.map(lambda part: self._run(part, deadline, report), due))

    def _run(self, part: Part, deadline: float, report: Callable[[], None]) -> None:
        log, began = self._folder / f"{part.name.replace(' ', '-')}.log", time.monotonic()
        with log.open("w") as out:
            command, env = [sys.executable, "-m", *map(str, part.arguments)], os.environ | part.env
            process = subprocess.Popen(command, stdout=out, stderr=out, env=env, start_new_session=True)
        try:
            status = process.wait(min(part.limit, deadline - began))
            error = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            if deadline - began < part.limit:
                print(f"{part.name}: left for the next run", flush=True)
                return
            error = f"took over {part.limit} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its servers too
            process.wait(30)
        lines, seconds = log.read_text(errors="replace").splitlines(), time.monotonic() - began
        said = (json.loads(line.removeprefix("figures ")) for line in lines if line.startswith("figures "))
        result = {"seconds": seconds, "figures": {name: value for each in said for name, value in each.items()}}
        with self._lock:
            self.ended[part.name] = result | {"error": error and "\n".join([error, *lines[-25:]])}
            write_file(self._path, json.dumps({"version": self._version, "ended": self.ended}).encode())
            report()
        print(f"{part.name}: {error or 'done'}, {seconds:.0f} s", flush=True)
