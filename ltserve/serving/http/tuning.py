"""The routes for files, fine-tuning jobs and adapters."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct
from starlette.datastructures import UploadFile
from starlette.responses import FileResponse

from ltserve.serving.bodies import parse
from ltserve.serving.http import resources
from ltserve.serving.http.replies import Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.params import LoadParams, Params, UnloadParams
from ltserve.serving.tuning.files import UPLOAD_PURPOSE
from ltserve.serving.tuning.records import Job
from ltserve.spec.errors import InvalidRequest, StorageFailed
from ltserve.spec.training import Method, Seed, Settings

MAX_PAGE = 10_000
JOBS = "/v1/fine_tuning/jobs"


class _MethodBody(Struct, frozen=True, forbid_unknown_fields=True):
    hyperparameters: dict[str, Any] | None = None


class _Method(Struct, frozen=True, forbid_unknown_fields=True):
    type: Method
    supervised: _MethodBody | None = None
    dpo: _MethodBody | None = None


class _NewJob(Params, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1)]
    training_file: str
    validation_file: str | None = None
    method: _Method = _Method("supervised")
    hyperparameters: dict[str, Any] = msgspec.field(default_factory=dict)
    suffix: str = ""
    seed: Seed | None = None
    metadata: (
        Annotated[dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]
        | None
    ) = None

    def settings(self) -> Settings:
        bodies: dict[Method, _MethodBody | None] = {"supervised": self.method.supervised, "dpo": self.method.dpo}
        inner = (bodies.pop(self.method.type) or _MethodBody()).hyperparameters or {}
        if any(bodies.values()):
            raise InvalidRequest(f"`method` has the type {self.method.type!r} and another's settings", param="method")
        if twice := inner.keys() & self.hyperparameters.keys():
            raise InvalidRequest(f"`{min(twice):.80}` is in both `hyperparameters` and `method`", param="method")
        given = {name: value for name, value in (inner | self.hyperparameters).items() if value != "auto"}
        if isinstance(targets := given.get("target_modules"), str):
            given["target_modules"] = [targets]
        try:
            return msgspec.convert(given, Settings)
        except msgspec.ValidationError as error:
            raise InvalidRequest(
                f"The hyperparameters are not valid: {error!s:.300}", param="hyperparameters"
            ) from None


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    _add_adapters(app, lifecycle)
    _add_files(app, lifecycle)
    _add_jobs(app, lifecycle)


def _add_adapters(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        service, params = lifecycle.service, parse(request.state.body, LoadParams)
        model = await service.library.load(params.lora_name, params.lora_path, any_base=params.allow_base_mismatch)
        return json_response(resources.model(lifecycle.catalog.adapter_card(model)))

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        name = parse(request.state.body, UnloadParams).lora_name
        await lifecycle.service.library.unload(name)
        return json_response({"id": name, "object": "model", "unloaded": True})

    @app.delete("/v1/models/{name:path}")
    async def delete(request: Request) -> Response:
        await lifecycle.service.library.delete(name := request.path_params["name"])
        return json_response({"id": name, "object": "model", "deleted": True})


def _add_files(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.post("/v1/files")
    async def upload(request: Request) -> Response:
        try:
            form = await request.form(max_files=1, max_fields=8)
        except OSError as error:
            raise StorageFailed(f"The upload cannot be buffered in TMPDIR: {error}") from None
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise InvalidRequest("Send multipart/form-data with a `file` and a `purpose`", param="file")
            if (purpose := form.get("purpose")) != UPLOAD_PURPOSE:
                raise InvalidRequest(f"`purpose` is {purpose!r:.60}; use {UPLOAD_PURPOSE!r}", param="purpose")
            if others := form.keys() - {"file", "purpose"}:
                name = f"{min(others):.80}"
                raise InvalidRequest(
                    f"`{name}` is not supported; leave it out", param=name, code="unsupported_parameter"
                )
            added = await lifecycle.service.files.add(file.filename or "", UPLOAD_PURPOSE, file.file)
        finally:
            await form.close()
        return json_response(resources.file(added))

    @app.get("/v1/files")
    async def files(request: Request) -> Response:
        query = request.query_params
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise InvalidRequest("`order` is 'asc' or 'desc'", param="order")
        found = [file for file in lifecycle.service.files.all() if query.get("purpose") in (None, file.purpose)]
        return _page(request, found if order == "asc" else found[::-1], resources.file, MAX_PAGE)

    @app.get("/v1/files/{id}")
    async def file(request: Request) -> Response:
        return json_response(resources.file(lifecycle.service.files.get(request.path_params["id"])))

    @app.get("/v1/files/{id}/content")
    async def content(request: Request) -> Response:
        files, file_id = lifecycle.service.files, request.path_params["id"]
        name, headers = files.get(file_id).filename or file_id, {"x-content-type-options": "nosniff"}
        return FileResponse(files.path(file_id), 200, headers, "application/octet-stream", filename=name)

    @app.delete("/v1/files/{id}")
    async def delete(request: Request) -> Response:
        await lifecycle.service.files.delete(file_id := request.path_params["id"])
        return json_response({"id": file_id, "object": "file", "deleted": True})


def _add_jobs(app: FastAPI, lifecycle: Lifecycle) -> None:
    def described(job: Job) -> Json:
        return resources.job(job, lifecycle.service.jobs.estimates.get(job.id))

    @app.post(JOBS)
    async def create(request: Request) -> Response:
        params = parse(request.state.body, _NewJob)
        if lifecycle.catalog.models.get(params.model, tuned := lifecycle.service) is not tuned:
            raise InvalidRequest(f"Only the first language model, {tuned.name!r}, can be fine-tuned", param="model")
        job = await lifecycle.service.jobs.create(
            model=params.model,
            training_file=params.training_file,
            validation_file=params.validation_file,
            method=params.method.type,
            settings=params.settings(),
            seed=params.seed,
            suffix=params.suffix,
            metadata=params.metadata,
        )
        return json_response(described(job))

    @app.get(JOBS)
    async def jobs(request: Request) -> Response:
        wanted = {key[9:-1]: value for key, value in request.query_params.items() if key.startswith("metadata[")}
        found = [job for job in lifecycle.service.jobs.all() if wanted.items() <= (job.metadata or {}).items()]
        return _page(request, found[::-1], described, 20)

    @app.get(JOBS + "/{id}")
    async def job(request: Request) -> Response:
        return json_response(described(lifecycle.service.jobs.get(request.path_params["id"])))

    @app.post(JOBS + "/{id}/cancel")
    async def cancel(request: Request) -> Response:
        return json_response(described(await lifecycle.service.jobs.cancel(request.path_params["id"])))

    @app.post(JOBS + "/{id}/pause")
    async def pause(request: Request) -> Response:
        return json_response(described(await lifecycle.service.jobs.pause(request.path_params["id"])))

    @app.post(JOBS + "/{id}/resume")
    async def resume(request: Request) -> Response:
        return json_response(described(await lifecycle.service.jobs.resume(request.path_params["id"])))

    @app.get(JOBS + "/{id}/events")
    async def events(request: Request) -> Response:
        after, limit = request.query_params.get("after"), _limit(request, 20)
        found = await lifecycle.service.jobs.events(request.path_params["id"], after, limit + 1)
        return _listing(list(map(resources.event, found)), limit)

    @app.get(JOBS + "/{id}/checkpoints")
    async def checkpoints(request: Request) -> Response:
        job = lifecycle.service.jobs.get(request.path_params["id"])
        return _page(request, job.checkpoints[::-1], lambda checkpoint: resources.checkpoint(job, checkpoint), 10)


def _page(request: Request, rows: Sequence[Any], describe: Callable[[Any], Json], default: int) -> Response:
    first, limit = 0, _limit(request, default)
    if after := request.query_params.get("after"):
        first = next((i for i, row in enumerate(rows, 1) if row.id == after), 0)
        if not first:
            raise InvalidRequest(f"`after` is {after!r:.200}, which this list does not have", param="after")
    return _listing(list(map(describe, rows[first : first + limit + 1])), limit)


def _listing(items: list[Json], limit: int) -> Response:
    """`items` runs one past the limit if there are more."""
    data = items[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return json_response({"object": "list", "data": data, "has_more": len(items) > limit, **ends})


def _limit(request: Request, default: int) -> int:
    try:
        limit: int = msgspec.convert(
            request.query_params.get("limit", default), Annotated[int, Meta(ge=1, le=MAX_PAGE)], strict=False
        )
    except msgspec.ValidationError:
        raise InvalidRequest(f"`limit` is a whole number from 1 to {MAX_PAGE}", param="limit") from None
    return limit
