"""`lt-admin`: manages the versions behind a name, and backs up and restores a server's data."""

import asyncio
import getpass
import os
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ltserve.cli import command
from ltserve.clients.http import HttpClient
from ltserve.clients.terminal import escape_controls
from ltserve.host.files import atomic_write
from ltserve.spec.errors import LtserveError

IDLE_SECONDS = 300

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name that clients send as `model`.")]
Key = Annotated[str | None, typer.Option(envvar=["LT_ADMIN_KEY", "LT_API_KEY"], help="The server's admin key.")]
Author = Annotated[str | None, typer.Option(help="The author to record in the history. [default: your login name]")]
Note = Annotated[str, typer.Option(help="A note to record in the history.")]
JsonReply = Annotated[bool, typer.Option("--json", help="Print the server's reply as JSON.")]


def promote(
    url: command.Url,
    name: Name,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A fine-tuned model, a checkpoint or a folder in --adapter-dir."),
    ] = None,
    canary: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Send MODEL only this share of NAME's requests, such as 0.1.")
    ] = None,
    author: Author = None,
    note: Note = "",
    allow_base_mismatch: command.AllowBaseMismatch = False,
    admin_key: Key = None,
    json: JsonReply = False,
) -> None:
    """Point NAME at MODEL. Without MODEL, promote NAME's canary."""
    if canary is not None and not 0 < canary <= 1:
        raise LtserveError(f"--canary is {canary:g}; give a share above 0 and up to 1")
    body = {"model": model, "canary": canary, "allow_base_mismatch": allow_base_mismatch} | _attribution(author, note)
    _show(asyncio.run(_call(url, admin_key, "POST", f"{_path(name)}/promote", body)), json=json)


def rollback(
    url: command.Url,
    name: Name,
    to: Annotated[int | None, typer.Option(min=1, metavar="VERSION", help="Return to this version.")] = None,
    author: Author = None,
    note: Note = "",
    admin_key: Key = None,
    json: JsonReply = False,
) -> None:
    """End NAME's canary. If it has none, return to its previous version."""
    body = {"version": to} | _attribution(author, note)
    _show(asyncio.run(_call(url, admin_key, "POST", f"{_path(name)}/rollback", body)), json=json)


def versions(url: command.Url, name: Name, admin_key: Key = None, json: JsonReply = False) -> None:
    """List NAME's versions, with the author and training data of each."""
    _show(asyncio.run(_call(url, admin_key, "GET", _path(name))), json=json)


def backup(
    url: command.Url,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, metavar="FILE", help="The zip to write.")],
    admin_key: Key = None,
) -> None:
    """Save a running server's data folder and names to a zip file."""
    from ltserve.serving.workspace.backup import check

    async def download() -> None:
        async with _connect(url, admin_key) as http, http.stream("GET", "/v1/backup") as chunks:
            with atomic_write(output) as file:
                async for chunk in chunks:
                    file.write(chunk)
                file.flush()
                check(Path(file.name), "the server's reply")

    os.umask(0o077)  # the backup must be as private as the data folder
    asyncio.run(download())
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


def _path(name: str) -> str:
    return "/v1/names/" + quote(name, safe="").replace(".", "%2E")


def _attribution(author: str | None, note: str) -> dict[str, Any]:
    with suppress(KeyError, OSError):  # a container's user may have no name
        author = author or getpass.getuser()
    return {"author": author, "note": note}


def _connect(url: str, key: str | None) -> aclosing[HttpClient]:
    return aclosing(HttpClient(url, key, idle_timeout=IDLE_SECONDS))


async def _call(url: str, key: str | None, method: str, path: str, body: object = None) -> dict[str, Any]:
    async with _connect(url, key) as http:
        reply = await http.json(method, path, json=body)
    if not isinstance(reply, dict) or reply.get("object") != "name":
        raise LtserveError(f"the reply from {url} does not describe a name; check that it is an ltserve server")
    return reply


def _show(name: dict[str, Any], *, json: bool) -> None:
    if json:
        command.print_json(name)
        return
    states = {name["live"]: "live"}
    if canary := name["canary"]:
        states[canary["version"]] = f"canary, {canary['share'] * 100:g}%"
    table = Table("Version", "State", "Made (UTC)", "By", "Data SHA-256", "From", "Note", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for each in name["versions"]:
        state = states.get(each["version"], "forgotten" if each["forgotten"] else "")
        made = f"{datetime.fromtimestamp(each['created_at'], UTC):%Y-%m-%d %H:%M}"
        data, source = (each["data_sha256"] or "")[:12], each["source"] or ""
        cells = each["version"], state, made, each["author"], data, source, each["note"]
        table.add_row(*(Text(escape_controls(str(cell))) for cell in cells))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
    if name["fault"]:
        typer.echo(f"warning: this replica is out of sync with the name: {escape_controls(name['fault'])}", err=True)


def main() -> None:
    command.run(promote, rollback, versions, backup, restore, help="Promote and roll back names, and back up servers.")
