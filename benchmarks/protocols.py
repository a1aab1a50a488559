"""Tokens a second over gRPC and over HTTP from one server, in turns, with stock asyncio clients.

Usage: python benchmarks/protocols.py MODEL.pt2
"""

import asyncio
import json
import statistics
import sys
import time
import uuid
from collections import defaultdict
from importlib import resources

import grpc
import httpx
from servers import running

sys.path.append(str(resources.files("ltserve") / "proto"))
messages, services = grpc.protos_and_services("ltserve.proto")

TOKENS, ROUNDS = 128, 15


def body() -> dict:
    return {"prompt": uuid.uuid4().hex[:8], "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}


async def over_http(client: httpx.AsyncClient, stream: bool) -> int:
    if not stream:
        return (await client.post("/v1/completions", json=body())).json()["usage"]["completion_tokens"]
    asked = body() | {"stream": True, "stream_options": {"include_usage": True}}
    async with client.stream("POST", "/v1/completions", json=asked) as response:
        chunks = [json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: {")]
    return chunks[-1]["usage"]["completion_tokens"]


async def over_grpc(stub: object, stream: bool) -> int:
    request = messages.CompletionRequest(**body())
    replies = [reply async for reply in stub.CompleteStream(request)] if stream else [await stub.Complete(request)]
    return replies[-1].usage.completion_tokens


async def main(http_address: str, grpc_address: str) -> None:
    async with (
        httpx.AsyncClient(base_url=f"http://{http_address}", timeout=300, trust_env=False) as client,
        grpc.aio.insecure_channel(grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        sides = [(over_grpc, services.InferenceStub(channel)), (over_http, client)]
        for stream, clients in (False, 1), (False, 16), (True, 1), (True, 16):
            rates = defaultdict(list)
            for _ in range(ROUNDS):
                sides.reverse()
                for ask, through in sides:
                    began = time.perf_counter()
                    tokens = sum(await asyncio.gather(*(ask(through, stream) for _ in range(clients))))
                    rates[ask].append(tokens / (time.perf_counter() - began))
            ours, other = (statistics.median(rates[ask]) for ask in (over_grpc, over_http))
            case = f"{'streamed' if stream else 'whole'}, {clients} at once"
            print(f"{case:21} gRPC {ours:6.0f}  HTTP {other:6.0f} tokens/s  ratio {ours / other:.2f}")


if __name__ == "__main__":
    with running(sys.argv[1]) as addresses:
        asyncio.run(main(*addresses))
