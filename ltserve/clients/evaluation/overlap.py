"""Finds the test lines whose questions a model was trained on."""

import asyncio
import re
import tempfile
from collections import defaultdict
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct

from ltserve.clients.evaluation.cases import Case, cases_of
from ltserve.clients.evaluation.client import EvalClient
from ltserve.clients.evaluation.run import EvalTarget
from ltserve.clients.http import FileObject, HttpClient, name_path
from ltserve.clients.jobs import ALL_JOBS
from ltserve.data.reader import DataLine, scan
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import JOB_PREFIX, Columns, DataSource

_OF_AN_ADAPTER = re.compile(r"fp_[0-9a-f]{12}_[0-9a-f]{12}")


class _Trained(Struct):
    """A job, or a version of a name."""

    training_file: str | None = None
    fine_tuned_model: str | None = None
    system_fingerprint: str = ""


class _Listing(Struct):
    data: list[_Trained] = []
    versions: list[_Trained] = []


def lines_in(source: DataSource, target: EvalTarget, columns: Columns | None, cases: list[Case]) -> list[int]:
    """The numbers of the test lines that ask what some line of `source` asks."""
    lines, found = defaultdict[bytes, list[int]](list), set[int]()
    for case in cases:
        lines[_question(case)].append(case.line)

    def take(line: DataLine) -> None:
        with suppress(LtserveError):  # a line that asks nothing, such as plain text
            found.update(number for case in cases_of(line) for number in lines.get(_question(case), ()))

    read = partial(scan, source, source.location, take, reads_images=target.reads_images)
    try:
        read(columns=columns)
    except LtserveError:
        if columns is None:
            raise
        read()  # --columns is for the test data, and this may have another shape
    return sorted(found)


def lines_on_server(target: EvalTarget, client: EvalClient, columns: Columns | None, cases: list[Case]) -> list[int]:
    """`lines_in` the model's training file, if its server is ours, still has that file, and lets this key read it."""

    async def download(folder: Path) -> DataSource | None:
        async with aclosing(target.connect()) as http:
            if not (file := await _training_file(http, client)):
                return None
            path = f"/v1/files/{quote(file, safe='')}"
            name = (await http.json(FileObject, "GET", path)).filename
            async with http.stream("GET", f"{path}/content") as chunks:
                with (folder / "data").open("wb") as copy:
                    async for chunk in chunks:
                        copy.write(chunk)
            return DataSource(str(folder / "data"), name)

    if any(map(_OF_AN_ADAPTER.fullmatch, client.fingerprints)):
        with tempfile.TemporaryDirectory() as folder, suppress(LtserveError):
            if source := asyncio.run(download(Path(folder))):
                return lines_in(source, target, columns, cases)
    return []


async def _training_file(http: HttpClient, client: EvalClient) -> str | None:
    path = ALL_JOBS if client.model.startswith(JOB_PREFIX) else name_path(client.model)
    listing = await http.json(_Listing, "GET", path)
    jobs = (job for job in listing.data if job.fine_tuned_model and client.model.startswith(job.fine_tuned_model))
    versions = (version for version in listing.versions if version.system_fingerprint in client.fingerprints)
    return next((each.training_file for each in (*jobs, *versions)), None)


def _question(case: Case) -> bytes:
    return msgspec.json.encode(case.request.get("messages") or case.request["prompt"], order="sorted")
