"""`lt-admin`."""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ltserve.cli import command
from ltserve.host.files import atomic_write
from ltserve.spec.errors import LtserveError

QUIET_SECONDS = 300

Url = Annotated[str, typer.Argument(metavar="URL", help="A server, such as http://127.0.0.1:8000.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="What clients give as `model`.")]
Key = Annotated[str | None, typer.Option(envvar=["LT_ADMIN_KEY", "LT_API_KEY"], help="Sent as a bearer token.")]
Author = Annotated[str | None, typer.Option(help="For the history. By default your login name.")]
Note = Annotated[str, typer.Option(help="For the history.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's reply.")]


def promote(
    url: Url,
    name: Name,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A job's model, a checkpoint, or a folder in --adapter-dir."),
    ] = None,
    canary: Annotated[float | None, typer.Option(metavar="SHARE", help="Give it only this share, such as 0.1.")] = None,
    author: Author = None,
    note: Note = "",
    allow_base_mismatch: command.AllowBaseMismatch = False,
    admin_key: Key = None,
    json: AsJson = False,
) -> None:
    """Point NAME at MODEL, or without one at its canary."""
    if canary is not None and not 0 < canary <= 1:
        raise LtserveError(f"--canary is {canary:g}; give a share above 0 and up to 1")
    body = {"model": model, "canary": canary, "allow_base_mismatch": allow_base_mismatch} | _signed(author, note)
    _show(_call(url, admin_key, "POST", f"{_path(name)}/promote", body), json=json)


def rollback(
    url: Url,
    name: Name,
    to: Annotated[int | None, typer.Option(min=1, metavar="VERSION", help="Go to this one.")] = None,
    author: Author = None,
    note: Note = "",
    admin_key: Key = None,
    json: AsJson = False,
) -> None:
    """End NAME's canary, or else return to its previous version."""
    _show(_call(url, admin_key, "POST", f"{_path(name)}/rollback", {"version": to} | _signed(author, note)), json=json)


def versions(url: Url, name: Name, admin_key: Key = None, json: AsJson = False) -> None:
    """List NAME's versions, with who made each from what data."""
    _show(_call(url, admin_key, "GET", _path(name)), json=json)


def backup(
    url: Url,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, metavar="FILE", help="A zip file.")],
    admin_key: Key = None,
) -> None:
    """Copy a running server's data folder and names."""
    from ltserve.serving.workspace.backup import check

    os.umask(0o077)  # as private as the data folder
    with _request(url, admin_key, "GET", "/v1/backup") as reply, atomic_write(output) as file:
        file.writelines(reply.iter_bytes())
        file.flush()
        check(Path(file.name))
    print(f"Wrote {output}")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="A backup.")],
    data_dir: Annotated[Path, typer.Option(file_okay=False, help="A new or empty folder.")],
) -> None:
    """Make a data folder from a backup."""
    from ltserve.serving.workspace import backup

    backup.restore(file, data_dir)
    print(f"Restored; serve it with --data-dir {data_dir}")


def _path(name: str) -> str:
    return "/v1/names/" + quote(name, safe="").replace(".", "%2E")


def _signed(author: str | None, note: str) -> dict[str, Any]:
    with suppress(KeyError, OSError):  # a container's user may have no name
        author = author or getpass.getuser()
    return {"author": author, "note": note}


@contextmanager
def _request(url: str, key: str | None, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
    address, headers = url.rstrip("/").removesuffix("/v1") + path, {"authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.stream(method, address, json=body, headers=headers, timeout=QUIET_SECONDS) as reply:
            if not reply.is_success:
                reason = reply.read().decode(errors="replace")
                with suppress(ValueError, LookupError, TypeError):
                    reason = reply.json()["error"]["message"]
                raise LtserveError(f"{url} answered {reply.status_code}: {_plain(reason):.1000}")
            yield reply
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise LtserveError(f"the request to {url} failed: {str(error) or repr(error)}") from None


def _call(url: str, key: str | None, method: str, path: str, body: object = None) -> dict[str, Any]:
    with _request(url, key, method, path, body) as reply, suppress(msgspec.DecodeError):
        if (found := msgspec.json.decode(reply.read(), type=dict[str, Any])).get("object") == "name":
            return found
    raise LtserveError(f"{url} did not answer as ltserve does")


def _show(name: dict[str, Any], *, json: bool) -> None:
    if json:
        print(msgspec.json.format(msgspec.json.encode(name).decode()))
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
        table.add_row(
            *(Text(_plain(cell)) for cell in (each["version"], state, made, each["author"], data, source, each["note"]))
        )
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
    if name["fault"]:
        typer.echo(f"warning: this replica does not follow the name: {_plain(name['fault'])}", err=True)


def _plain(value: object) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def main() -> None:
    command.run(promote, rollback, versions, backup, restore, help="Promote and roll back names, and back servers up.")
