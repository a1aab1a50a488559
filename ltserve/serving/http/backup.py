"""The route for backups."""

from functools import partial

from fastapi import FastAPI, Response
from starlette.types import Receive, Scope, Send

from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.workspace import backup
from ltserve.serving.workspace.workspace import Workspace

_HEADERS = [
    (b"content-type", b"application/zip"),
    (b"content-disposition", b'attachment; filename="ltserve-backup.zip"'),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # otherwise nginx would keep a copy on its own disk
]


class _Backup(Response):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with backup.snapshot(self._workspace.store, self._workspace.follower.registry) as chunks:
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while (chunk := await self._workspace.follower.mount.run(partial(next, chunks, None))) is not None:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.get("/v1/backup")
    async def take_backup() -> Response:
        await backup.verify(lifecycle.workspace)
        return _Backup(lifecycle.workspace)
