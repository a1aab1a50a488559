"""The routes for fine-tuning jobs and adapters."""

from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct

from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.params import LoadParams, Metadata, Params, UnloadParams
from ltserve.serving.http import listings, resources
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.storage.records import JobRecord
from ltserve.spec.errors import InvalidRequest
from ltserve.spec.training import Seed, ServedMethod, Settings

JOBS = "/v1/fine_tuning/jobs"


class _MethodBody(Struct, frozen=True, forbid_unknown_fields=True):
    hyperparameters: dict[str, Any] | None = None


class _Method(Struct, frozen=True, forbid_unknown_fields=True):
    type: ServedMethod
    supervised: _MethodBody | None = None
    dpo: _MethodBody | None = None


class NewJob(Params, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1)]
    training_file: str
    validation_file: str | None = None
    method: _Method = _Method("supervised")
    hyperparameters: dict[str, Any] = msgspec.field(default_factory=dict)
    suffix: str = ""
    seed: Seed | None = None
    metadata: Metadata | None = None

    def settings(self) -> Settings:
        bodies: dict[ServedMethod, _MethodBody | None] = {"supervised": self.method.supervised, "dpo": self.method.dpo}
        inner = (bodies.pop(self.method.type) or _MethodBody()).hyperparameters or {}
        if any(bodies.values()):
            raise InvalidRequest(f"`method` has the type {self.method.type!r} and another's settings", param="method")
        if duplicates := inner.keys() & self.hyperparameters.keys():
            raise InvalidRequest(f"`{min(duplicates):.80}` is in both `hyperparameters` and `method`", param="method")
        given = {name: value for name, value in (inner | self.hyperparameters).items() if value != "auto"}
        if isinstance(targets := given.get("target_modules"), str):
            given["target_modules"] = [targets]
        try:
            return msgspec.convert(given, Settings)
        except msgspec.ValidationError as error:
            message = f"The hyperparameters are not valid: {error!s:.300}"
            raise InvalidRequest(message, param="hyperparameters") from None


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.post("/v1/load_lora_adapter", **takes(LoadParams))
    async def load(request: Request) -> Response:
        names, params = lifecycle.workspace.names, parse(request.state.body, LoadParams)
        model = await names.load(params.lora_name, params.lora_path, any_base=params.allow_base_mismatch)
        return json_response(resources.model(lifecycle.catalog.adapter_card(model)))

    @app.post("/v1/unload_lora_adapter", **takes(UnloadParams))
    async def unload(request: Request) -> Response:
        name = parse(request.state.body, UnloadParams).lora_name
        await lifecycle.workspace.adapters.unload(name)
        return json_response({"id": name, "object": "model", "unloaded": True})

    @app.delete("/v1/models/{name:path}")
    async def delete(request: Request) -> Response:
        await lifecycle.workspace.adapters.delete(name := request.path_params["name"])
        return json_response({"id": name, "object": "model", "deleted": True})

    def to_json(job: JobRecord) -> Json:
        jobs = lifecycle.workspace.jobs
        return resources.job(jobs.without_deleted(job), jobs.estimates.get(job.id))

    @app.post(JOBS, **takes(NewJob))
    async def create(request: Request) -> Response:
        params = parse(request.state.body, NewJob)
        if lifecycle.catalog.models.get(params.model, primary := lifecycle.workspace.service) is not primary:
            raise InvalidRequest(f"Only the first language model, {primary.name!r}, can be fine-tuned", param="model")
        job = await lifecycle.workspace.jobs.create(
            model=params.model,
            training_file=params.training_file,
            validation_file=params.validation_file,
            method=params.method.type,
            settings=params.settings(),
            seed=params.seed,
            suffix=params.suffix,
            metadata=params.metadata,
        )
        return json_response(to_json(job))

    @app.get(JOBS, **takes(query=("after", "limit")))
    async def jobs(request: Request) -> Response:
        wanted = listings.metadata_of(request)
        found = [job for job in lifecycle.workspace.jobs.all() if wanted.items() <= (job.metadata or {}).items()]
        return listings.page(request, found[::-1], to_json, 20)

    @app.get(JOBS + "/{id}")
    async def job(request: Request) -> Response:
        return json_response(to_json(lifecycle.workspace.jobs.get(request.path_params["id"])))

    @app.post(JOBS + "/{id}/cancel")
    async def cancel(request: Request) -> Response:
        return json_response(to_json(await lifecycle.workspace.jobs.cancel(request.path_params["id"])))

    @app.post(JOBS + "/{id}/pause")
    async def pause(request: Request) -> Response:
        return json_response(to_json(await lifecycle.workspace.jobs.pause(request.path_params["id"])))

    @app.post(JOBS + "/{id}/resume")
    async def resume(request: Request) -> Response:
        return json_response(to_json(await lifecycle.workspace.jobs.resume(request.path_params["id"])))

    @app.get(JOBS + "/{id}/events", **takes(query=("after", "limit")))
    async def events(request: Request) -> Response:
        after, limit = request.query_params.get("after"), listings.limit_of(request, 20)
        found = await lifecycle.workspace.jobs.events(request.path_params["id"], after, limit + 1)
        return listings.listing(list(map(resources.event, found)), limit)

    @app.get(JOBS + "/{id}/checkpoints", **takes(query=("after", "limit")))
    async def checkpoints(request: Request) -> Response:
        job = lifecycle.workspace.jobs.without_deleted(lifecycle.workspace.jobs.get(request.path_params["id"]))
        return listings.page(request, job.checkpoints[::-1], lambda row: resources.checkpoint(job, row), 10)
