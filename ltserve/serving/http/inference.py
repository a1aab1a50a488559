"""The Open Inference Protocol over HTTP, with its extension for binary tensors."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct

from ltserve import __version__
from ltserve.serving.generation.bodies import check_value_count
from ltserve.serving.generation.predictor import MAX_LISTED_VALUES, VERSION, Input, Predictor, check_parameters, numbers
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.spec.call import Array
from ltserve.spec.errors import InvalidRequest

HEADER_LENGTH = "inference-header-content-length"
EXTENSIONS = ["binary_tensor_data", "classification"]

Parameters = dict[str, str | int | float | bool]


class _Input(Struct, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...]
    parameters: Parameters | None = None
    data: list[Any] | None = None


class _Output(Struct, forbid_unknown_fields=True):
    name: str
    parameters: Parameters | None = None


class _Request(Struct, forbid_unknown_fields=True):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: Parameters | None = None
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats the name from the path here


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    def model_route(method: str, end: str) -> Callable[[Any], Any]:
        """Register a route with and without a version. A name may contain slashes, so the longer path goes first."""

        def add(handler: Any) -> Any:
            for version in "/versions/{version}", "":
                body = takes(_Request if method == "POST" else None)
                app.add_api_route(f"/v2/models/{{name:path}}{version}{end}", handler, methods=[method], **body)

        return add

    def predictor(request: Request) -> Predictor:
        return lifecycle.catalog.predictor(request.path_params["name"], request.path_params.get("version", ""))

    @app.get("/v2")
    async def server() -> Response:
        return json_response({"name": "ltserve", "version": __version__, "extensions": EXTENSIONS})

    @app.get("/v2/health/live")
    async def live() -> Response:
        return json_response({"live": True})

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        lifecycle.check_health()
        return json_response({"ready": True})

    @model_route("GET", "/ready")
    async def model_ready(request: Request) -> Response:
        lifecycle.check_health(name := predictor(request).name)
        return json_response({"name": name, "ready": True})

    @model_route("POST", "/infer")
    async def infer(request: Request) -> Response:
        return await _infer(predictor(request), request)

    @model_route("GET", "")
    async def metadata(request: Request) -> Response:
        return json_response(await predictor(request).metadata())


async def _infer(model: Predictor, request: Request) -> Response:
    body: bytes = request.state.body
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise InvalidRequest(f"The content encoding {encoding!r:.40} is not supported; send the body as it is")
    length = request.headers.get(HEADER_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 20 and (head := int(length)) <= len(body)):
        raise InvalidRequest(f"`{HEADER_LENGTH}` is {length!r:.40}, and the body has {len(body)} bytes")
    parsed = await model.offload.run(head, lambda: _decode(body[:head]))
    check_parameters(parameters := parsed.parameters or {})
    wanted = [(output.name, output.parameters or {}) for output in parsed.outputs or []]
    outputs = await model.infer(_inputs(parsed, memoryview(body)[head:]), wanted)

    options, default = dict(wanted), parameters.get("binary_data_output", False)
    binary = {name: array.data for name, array in outputs.items() if options.get(name, {}).get("binary_data", default)}

    def write() -> bytes:
        described = [_describe(name, array, binary=name in binary) for name, array in outputs.items()]
        reply = {"model_name": model.name, "model_version": VERSION, "outputs": described}
        return msgspec.json.encode(reply if parsed.id is None else reply | {"id": parsed.id})

    text = await model.offload.run(sum(len(outputs[name].data) for name in outputs.keys() - binary.keys()), write)
    if not binary:
        return Response(text, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(text))}
    return Response(b"".join([text, *binary.values()]), 200, headers, "application/octet-stream")


def _decode(text: bytes) -> _Request:
    check_value_count(text, MAX_LISTED_VALUES)
    try:
        return msgspec.json.decode(text, type=_Request)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not an inference request: {error!s:.300}") from None


def _inputs(parsed: _Request, rest: memoryview) -> list[Input]:
    inputs = []
    for given in parsed.inputs:
        check_parameters(parameters := given.parameters or {})
        size = parameters.get("binary_data_size")
        if (size is None) == (given.data is None):
            raise InvalidRequest(f"The input {given.name!r:.200} needs either `data` or a `binary_data_size`")
        data: bytes | list[Any] = given.data or []
        if size is not None:
            if type(size) is not int or not 0 <= size <= len(rest):
                raise InvalidRequest(f"`binary_data_size` is {size!r:.40}, and {len(rest)} bytes are left in the body")
            data, rest = bytes(rest[:size]), rest[size:]
        inputs.append(Input(given.name, given.datatype, given.shape, data))
    if rest:
        raise InvalidRequest(f"The body ends with {len(rest)} bytes that belong to no input")
    return inputs


def _describe(name: str, array: Array, *, binary: bool) -> Json:
    described: Json = {"name": name, "datatype": array.datatype, "shape": array.shape}
    if binary:
        return described | {"parameters": {"binary_data_size": len(array.data)}}
    if array.datatype == "BYTES":
        return described | {"data": _strings(memoryview(array.data))}
    if not np.isfinite(values := numbers(array)).all():
        raise InvalidRequest(f"The output {name!r} has NaN or infinity, which JSON cannot hold; ask for `binary_data`")
    return described | {"data": values.tolist()}


def _strings(data: memoryview) -> list[str]:
    strings = []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        strings.append(str(data[4:end], "utf-8"))
        data = data[end:]
    return strings
