"""gRPC's own services: health checking and reflection."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckResponse as Health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ltserve.serving.grpc.guard import RpcCall, RpcMethod
from ltserve.serving.grpc.messages import POOL
from ltserve.serving.lifecycle import Lifecycle
from ltserve.spec.errors import NotFound

HEALTH, REFLECTION = "grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"
LIVENESS = "liveness"  # checking this service name is like `/live`; checking any other is like `/health`
WATCH_SECONDS = 1
REFLECTION_SECONDS = 3600  # allowed between two requests, since a tool keeps this stream open while it makes its calls


def services(lifecycle: Lifecycle, names: Collection[str]) -> dict[str, dict[str, RpcMethod]]:
    def health(service: str) -> Health:
        if service not in ("", LIVENESS, *names):
            return Health(status=Health.SERVICE_UNKNOWN)
        return Health(status=Health.SERVING if service == LIVENESS or lifecycle.is_healthy() else Health.NOT_SERVING)

    async def check(request: Any, _: RpcCall) -> Message:
        if (reply := health(request.service)).status == Health.SERVICE_UNKNOWN:
            raise NotFound(f"There is no service {request.service!r:.200}")
        return reply

    async def watch(request: Any, call: RpcCall) -> None:
        sent = None
        while True:
            if (now := health(request.service)) != sent:
                await call.send(sent := now)
            await asyncio.sleep(WATCH_SECONDS)

    servicer: Any = reflection.aio.ReflectionServicer([*names, HEALTH, REFLECTION], POOL)

    async def reflect(first: Any, call: RpcCall) -> None:
        async def requests() -> AsyncIterator[Any]:
            request = first
            while request is not None:
                yield reflection_pb2.ServerReflectionRequest.FromString(request.SerializeToString())
                request = await call.read(seconds=REFLECTION_SECONDS)

        async for reply in servicer.ServerReflectionInfo(requests(), None):
            await call.send(reply)

    return {
        HEALTH: {
            "Check": RpcMethod(check, keyless=True, probe=True),
            "Watch": RpcMethod(watch, keyless=True, probe=True),
        },
        REFLECTION: {"ServerReflectionInfo": RpcMethod(reflect, inference=True, probe=True)},
    }
