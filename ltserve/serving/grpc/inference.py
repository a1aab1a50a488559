"""The Open Inference Protocol over gRPC."""

from functools import partial
from typing import Any

from google.protobuf.message import Message

from ltserve import __version__
from ltserve.serving.generation.predictor import MAX_LISTED_VALUES, VERSION, Input, Predictor, check_parameters
from ltserve.serving.grpc.guard import RpcCall, RpcMethod
from ltserve.serving.grpc.messages import message_class
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.limits import MAX_TENSOR_BYTES
from ltserve.spec.errors import InvalidRequest, LtserveError

MAX_TENSORS = 4096


def _response(method: str, **values: Any) -> Message:
    return message_class(f"inference.{method}Response")(**values)


def services(lifecycle: Lifecycle) -> dict[str, dict[str, RpcMethod]]:
    async def live(_: Any, __: RpcCall) -> Message:
        return _response("ServerLive", live=True)

    async def ready(_: Any, __: RpcCall) -> Message:
        return _response("ServerReady", ready=lifecycle.is_healthy())

    async def model_ready(request: Any, _: RpcCall) -> Message:
        try:
            name = lifecycle.catalog.predictor(request.name, request.version).name
        except LtserveError:
            return _response("ModelReady", ready=False)
        return _response("ModelReady", ready=lifecycle.is_healthy(name))

    async def server(_: Any, __: RpcCall) -> Message:
        return _response("ServerMetadata", name="ltserve", version=__version__, extensions=["classification"])

    async def metadata(request: Any, _: RpcCall) -> Message:
        return _response("ModelMetadata", **await lifecycle.catalog.predictor(request.name, request.version).metadata())

    async def infer(request: Any, _: RpcCall) -> Message:
        return await _infer(lifecycle.catalog.predictor(request.model_name, request.model_version), request)

    method = partial(RpcMethod, inference=True)
    return {
        "inference.GRPCInferenceService": {
            "ServerLive": method(live, probe=True),
            "ServerReady": method(ready, probe=True),
            "ModelReady": method(model_ready, probe=True),
            "ServerMetadata": method(server),
            "ModelMetadata": method(metadata),
            "ModelInfer": method(infer, max_bytes=MAX_TENSOR_BYTES),
        }
    }


async def _infer(model: Predictor, request: Any) -> Message:
    check_parameters(request.parameters)
    raw = request.raw_input_contents
    if max(len(request.inputs), len(request.outputs)) > MAX_TENSORS:
        raise InvalidRequest(f"The request names over {MAX_TENSORS} inputs or outputs")
    if raw and len(raw) != len(request.inputs):
        raise InvalidRequest(f"The request has {len(request.inputs)} inputs, and {len(raw)} `raw_input_contents`")
    inputs = [_input(given, raw[i] if raw else None) for i, given in enumerate(request.inputs)]
    outputs = await model.infer(inputs, [(output.name, _values(output.parameters)) for output in request.outputs])
    return _response(
        "ModelInfer",
        model_name=model.name,
        model_version=VERSION,
        id=request.id,
        outputs=[{"name": name, "datatype": array.datatype, "shape": array.shape} for name, array in outputs.items()],
        raw_output_contents=[array.data for array in outputs.values()],
    )


def _input(given: Any, raw: bytes | None) -> Input:
    check_parameters(given.parameters)
    lists = [values for _, values in given.contents.ListFields()]
    if len(lists) + (raw is not None) != 1:
        raise InvalidRequest(f"The input {given.name!r:.200} needs either one list of `contents`, or raw contents")
    if lists and len(lists[0]) > MAX_LISTED_VALUES:
        raise InvalidRequest(f"The input {given.name!r:.200} lists over {MAX_LISTED_VALUES} values; send raw contents")
    return Input(given.name, given.datatype, tuple(given.shape[:MAX_TENSORS]), lists[0] if raw is None else raw)


def _values(parameters: Any) -> dict[str, Any]:
    return {name: next((value for _, value in item.ListFields()), None) for name, item in parameters.items()}
