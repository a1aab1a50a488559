"""`lt-admin`: manages the versions behind a name, and lists, exports and backs up a server's data."""

import asyncio
import getpass
import io
import os
import tempfile
import zipfile
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ltserve.cli import command
from ltserve.clients.http import IDLE_SECONDS, HttpClient, name_path
from ltserve.clients.jobs import ALL_JOBS
from ltserve.clients.terminal import escape_controls
from ltserve.host.files import atomic_write
from ltserve.spec.errors import LtserveError

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name that clients send as `model`.")]
Author = Annotated[str | None, typer.Option(help="The author to record in the history. [default: your login name]")]
Note = Annotated[str, typer.Option(help="A note to record in the history.")]
JsonReply = Annotated[bool, typer.Option("--json", help="Print the server's reply as JSON.")]


def promote(
    url: command.Url,
    name: Name,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A job, its model or checkpoint, the base model, or a folder in --adapter-dir."
        ),
    ] = None,
    canary: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Send MODEL only this share of NAME's requests, such as 0.1.")
    ] = None,
    author: Author = None,
    note: Note = "",
    allow_base_mismatch: command.AllowBaseMismatch = False,
    admin_key: command.AdminKey = None,
    json: JsonReply = False,
) -> None:
    """Point NAME at MODEL. Without MODEL, promote NAME's canary."""
    if canary is not None and not 0 < canary <= 1:
        raise LtserveError(f"--canary is {canary:g}; give a share above 0 and up to 1")
    body = {"model": model, "canary": canary, "allow_base_mismatch": allow_base_mismatch} | _attribution(author, note)
    _show(asyncio.run(_call(url, admin_key, "POST", f"{name_path(name)}/promote", body)), json=json)


def rollback(
    url: command.Url,
    name: Name,
    to: Annotated[int | None, typer.Option(min=1, metavar="VERSION", help="Return to this version.")] = None,
    author: Author = None,
    note: Note = "",
    admin_key: command.AdminKey = None,
    json: JsonReply = False,
) -> None:
    """End NAME's canary. If it has none, return to its previous version."""
    body = {"version": to} | _attribution(author, note)
    _show(asyncio.run(_call(url, admin_key, "POST", f"{name_path(name)}/rollback", body)), json=json)


def versions(url: command.Url, name: Name, admin_key: command.AdminKey = None, json: JsonReply = False) -> None:
    """List NAME's versions, with the author and training data of each."""
    _show(asyncio.run(_call(url, admin_key, "GET", name_path(name))), json=json)


def names(url: command.Url, admin_key: command.AdminKey = None, json: JsonReply = False) -> None:
    """List the names, and the versions that they serve."""
    rows = [["Name", "Live", "Canary", "Fault"]]
    for each in (found := _list(url, admin_key, "/v1/names")):
        canary = each["canary"] and f"{each['canary']['version']}, {each['canary']['share'] * 100:g}%"
        rows.append([each["id"], each["live"], canary, each["fault"]])
    command.print_json(found) if json else _print(rows)


def jobs(url: command.Url, admin_key: command.AdminKey = None, json: JsonReply = False) -> None:
    """List the fine-tuning jobs, newest first."""
    rows = [["Job", "Status", "Made (UTC)", "From", "Model or error"]]
    for each in (found := _list(url, admin_key, ALL_JOBS)):
        result = each["fine_tuned_model"] or (each["error"] and each["error"]["message"].partition("\n")[0])
        rows.append([each["id"], each["status"], _time(each["created_at"]), each["model"], result])
    command.print_json(found) if json else _print(rows)


def models(url: command.Url, admin_key: command.AdminKey = None, json: JsonReply = False) -> None:
    """List all that requests can give as `model`."""
    rows: list[list[Any]] = [["Model", "Kind", "Base", "Fingerprint"]]
    for each in (found := _list(url, admin_key, "/v1/models")):
        rows.append([each.get(field) for field in ("id", "kind", "parent", "system_fingerprint")])
    command.print_json(found) if json else _print(rows)


def download(
    url: command.Url,
    name: Name,
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="A new or empty folder.")],
    version: Annotated[int | None, typer.Option(min=1, help="The version. [default: the live one]")] = None,
    admin_key: command.AdminKey = None,
) -> None:
    """Save a version of NAME as a PEFT adapter."""
    from ltserve.package.adapter import STORED_FILES, AdapterFiles

    if output.exists() and any(output.iterdir()):
        raise LtserveError(f"{output} is not empty; give a new folder")
    history = asyncio.run(_call(url, admin_key, "GET", name_path(name)))
    number = version or history["live"]
    if not (found := next((each for each in history["versions"] if each["version"] == number), None)):
        raise LtserveError(f"{name!r} has no version {number}; it has 1 to {len(history['versions'])}")
    if found["forgotten"] or not found["digest"]:
        raise LtserveError(f"version {number} {'was forgotten' if found['forgotten'] else 'is the base model'}")

    async def fetch() -> bytes:
        async with _connect(url, admin_key) as http:
            return await http.read("GET", f"/v1/versions/{found['digest']}")

    with zipfile.ZipFile(io.BytesIO(asyncio.run(fetch()))) as archive, tempfile.TemporaryDirectory() as scratch:
        archive.extractall(scratch, set(STORED_FILES).intersection(archive.namelist()))
        if (files := AdapterFiles.read(Path(scratch))).digest != found["digest"]:
            raise LtserveError(f"the files from {url} are not those of version {number}; try again")
    files.write(output)
    print(f"Wrote version {number} to {output}")


def export(
    url: command.Url,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, metavar="FILE", help="The JSONL to write.")],
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Take only those with this. Repeat it for several.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Take only those of this model.")] = None,
    admin_key: command.AdminKey = None,
) -> None:
    """Save the chat completions that were stored with `store: true`, as a training file."""
    from ltserve.clients import stored_chats

    if malformed := [each for each in metadata or () if "=" not in each]:
        raise LtserveError(f"--metadata is {malformed[0]!r}; give KEY=VALUE")
    wanted = dict(each.split("=", 1) for each in metadata or ())
    if len(wanted) < len(metadata or ()):
        raise LtserveError("--metadata repeats a key, and a completion has only one value for each")

    async def write() -> tuple[int, int]:
        async with _connect(url, admin_key) as http:
            with atomic_write(output) as file:
                written, skipped = await stored_chats.export(http, file, model, wanted)
                if not written:
                    raise LtserveError(f"there is nothing to export: {skipped} match, and none can be trained on")
        return written, skipped

    os.umask(0o077)  # it holds users' text
    written, skipped = asyncio.run(write())
    print(f"Wrote {written} chats to {output}" + f", and left out {skipped} that cannot be trained on" * bool(skipped))


def backup(
    url: command.Url,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, metavar="FILE", help="The zip to write.")],
    admin_key: command.AdminKey = None,
) -> None:
    """Save a running server's data folder and names to a zip file."""
    from ltserve.serving.workspace.backup import check

    async def fetch() -> None:
        async with _connect(url, admin_key) as http, http.stream("GET", "/v1/backup") as chunks:
            with atomic_write(output) as file:
                async for chunk in chunks:
                    file.write(chunk)
                file.flush()
                check(Path(file.name), "the server's reply")

    os.umask(0o077)  # the backup must be as private as the data folder
    asyncio.run(fetch())
    print(f"Wrote {output}")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="The backup to restore.")],
    data_dir: Annotated[
        Path, typer.Option(file_okay=False, help="The folder to restore into. It must be new or empty.")
    ],
) -> None:
    """Make a data folder from a backup."""
    from ltserve.serving.workspace import backup

    backup.restore(file, data_dir)
    print(f"Restored; serve it with --data-dir {data_dir}")


def _attribution(author: str | None, note: str) -> dict[str, Any]:
    with suppress(KeyError, OSError):  # a container's user may have no name
        author = author or getpass.getuser()
    return {"author": author, "note": note}


def _connect(url: str, key: str | None) -> aclosing[HttpClient]:
    return aclosing(HttpClient(url, key, idle_timeout=IDLE_SECONDS))


async def _call(
    url: str, key: str | None, method: str, path: str, body: object = None, kind: str = "name"
) -> dict[str, Any]:
    async with _connect(url, key) as http:
        reply = await http.json(dict[str, Any], method, path, json=body)
    if reply.get("object") != kind:
        raise LtserveError(f"the reply from {url} does not describe a {kind}; check that it is an ltserve server")
    return reply


def _list(url: str, key: str | None, path: str) -> list[dict[str, Any]]:
    listed: list[dict[str, Any]] = asyncio.run(_call(url, key, "GET", path, kind="list"))["data"]
    return listed


def _time(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


def _print(rows: list[list[Any]]) -> None:
    table = Table(*(Column(name, overflow="fold") for name in rows[0]), box=None, pad_edge=False)
    for cells in rows[1:]:
        table.add_row(*(Text(escape_controls(str(cell or ""))) for cell in cells))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def _show(name: dict[str, Any], *, json: bool) -> None:
    if json:
        command.print_json(name)
        return
    states = {name["live"]: "live"}
    if canary := name["canary"]:
        states[canary["version"]] = f"canary, {canary['share'] * 100:g}%"
    rows = [["Version", "State", "Made (UTC)", "By", "Data SHA-256", "From", "Note"]]
    for each in name["versions"]:
        state = states.get(each["version"], "forgotten" if each["forgotten"] else "")
        made, data = _time(each["created_at"]), (each["data_sha256"] or "")[:12]
        rows.append([each["version"], state, made, each["author"], data, each["source"], each["note"]])
    _print(rows)
    if name["fault"]:
        typer.echo(f"warning: this replica is out of sync with the name: {escape_controls(name['fault'])}", err=True)


def main() -> None:
    commands = promote, rollback, versions, download, names, jobs, models, export, backup, restore
    command.run(*commands, help="Promote and roll back names, and list, export and back up a server's data.")
