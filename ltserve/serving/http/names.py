"""The routes for names, which point at versions of an adapter and can be promoted and rolled back."""

import asyncio
import io
import zipfile
from typing import Annotated

from fastapi import FastAPI, Request, Response
from msgspec import Meta
from msgspec.structs import asdict

from ltserve.monitoring import request_context
from ltserve.serving.adapters.history import Attribution, History, Version
from ltserve.serving.adapters.registry import key_of
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.params import Count, Params
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.workspace.workspace import Workspace

NAME = "/v1/names/{name:path}"


class _Attributed(Params, frozen=True, kw_only=True):
    author: Annotated[str, Meta(max_length=256)] = ""
    note: Annotated[str, Meta(max_length=2048)] = ""

    @property
    def attribution(self) -> Attribution:
        return Attribution(self.author or request_context.current().address, self.note)


class PromoteRequest(_Attributed, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    canary: Annotated[float, Meta(gt=0, le=1)] | None = None
    allow_base_mismatch: bool = False


class RollbackRequest(_Attributed, frozen=True, kw_only=True):
    model: None = None
    version: Count | None = None


class ForgetRequest(_Attributed, frozen=True, kw_only=True):
    model: None = None
    version: Count


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    def reply(history: History) -> Response:
        workspace = lifecycle.workspace
        versions = [_version(workspace, version) for version in history.versions]
        changes = [_flat(asdict(change), "attribution") for change in history.changes]
        return json_response(_summary(workspace, history) | {"versions": versions, "changes": changes})

    @app.get("/v1/names")
    async def names() -> Response:
        workspace = lifecycle.workspace
        data = [_summary(workspace, each) for each in await workspace.names.all()]
        return json_response({"object": "list", "data": data, "faults": workspace.faults})

    @app.get(NAME)
    async def history(request: Request) -> Response:
        return reply(await lifecycle.workspace.names.get(request.path_params["name"]))

    @app.get("/v1/versions/{digest}")
    async def download(request: Request) -> Response:
        files = await lifecycle.workspace.names.files(request.path_params["digest"])
        return Response(await asyncio.to_thread(_zipped, files.contents), media_type="application/zip")

    @app.post(NAME + "/promote", **takes(PromoteRequest))
    async def promote(request: Request) -> Response:
        name, params = request.path_params["name"], parse(request.state.body, PromoteRequest)
        arguments = name, params.model, params.canary, params.attribution
        return reply(await lifecycle.workspace.names.promote(*arguments, any_base=params.allow_base_mismatch))

    @app.post(NAME + "/rollback", **takes(RollbackRequest))
    async def roll_back(request: Request) -> Response:
        name, params = request.path_params["name"], parse(request.state.body or b"{}", RollbackRequest)
        return reply(await lifecycle.workspace.names.roll_back(name, params.version, params.attribution))

    @app.post(NAME + "/forget", **takes(ForgetRequest))
    async def forget(request: Request) -> Response:
        name, params = request.path_params["name"], parse(request.state.body, ForgetRequest)
        return reply(await lifecycle.workspace.names.forget(name, params.version, params.attribution))

    @app.delete(NAME)
    async def delete_name(request: Request) -> Response:
        await lifecycle.workspace.names.delete(name := request.path_params["name"])
        return json_response({"id": name, "object": "name", "deleted": True})


def _zipped(files: dict[str, bytes]) -> memoryview:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getbuffer()


def _summary(workspace: Workspace, history: History) -> Json:
    """Describe a name. The `serving` and `fault` fields are about this replica only."""
    served = workspace.adapters.promoted.get(history.name)
    return {
        "id": history.name,
        "object": "name",
        "live": history.live,
        "canary": {"version": history.canary, "share": history.share} if history.canary else None,
        "serving": [model.version for model in (served, served and served.canary) if model],
        "fault": workspace.follower.faults.get(key_of(history.name))
        or workspace.adapters.damage_reports().get(history.name),
    }


def _version(workspace: Workspace, version: Version) -> Json:
    fields = _flat(asdict(version), "origin", "attribution")
    return {"version": fields.pop("number"), "system_fingerprint": workspace.service.fingerprint(version), **fields}


def _flat(fields: Json, *nested: str) -> Json:
    inner = {key: value for name in nested for key, value in asdict(fields.pop(name)).items()}
    return fields | inner
