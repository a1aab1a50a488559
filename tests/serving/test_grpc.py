"""Our own gRPC protocol, beside HTTP on the same server."""

import json
import signal
import socket
import ssl
import subprocess
import sys

import grpc
import httpx
import pytest
import trustme
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests import harness
from tests.adapters import make_adapter
from tests.conftest import ROOT
from tests.harness import serving, wait_until
from tests.serving.generation.test_validation import PAIR
from tests.serving.rpc import PROTOS, channel, compile_protos, failure, pb, stubs
from tests.serving.wire import CHAT, COMPLETIONS, HI, post, refusal

ENDLESS = pb.CompletionRequest(prompt="Hi", max_tokens=2000, ignore_eos=True, n=16)
KEY, ADMIN = [("authorization", "Bearer user")], [("authorization", "Bearer admin")]
SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.fixture(scope="module")
def client(tiny_server):
    with channel(tiny_server) as opened:
        yield stubs.InferenceStub(opened)


@pytest.fixture(scope="module")
def guarded(tiny_package, tiny_folder, tmp_path_factory):
    """A server with an API key, an admin key and TLS."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    make_adapter(tiny_folder, folder / "one")
    tls = "--ssl-certfile", folder / "chain.pem", "--ssl-keyfile", folder / "key.pem"
    keys = "--api-key", "user", "--admin-key", "admin"
    with serving(tiny_package, *tls, *keys, "--adapter-dir", folder, wait=False) as server:
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(server.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]) as opened:
            server.channel, server.trust = (
                opened,
                ssl.create_default_context(cadata=authority.cert_pem.bytes().decode()),
            )
            yield server


def test_the_shipped_descriptors_are_those_of_the_protos(tmp_path):
    compile_protos("--include_source_info", f"-o{tmp_path}/fresh", "ltserve.proto", "inference.proto")
    paths = tmp_path / "fresh", PROTOS / "descriptors.binpb"
    fresh, shipped = (descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()) for path in paths)
    assert fresh == shipped, "run `make protos`"


def test_constraints_and_tools_match_http(tiny_server, client):
    schema = {"type": "object", "properties": {"z": {"type": "boolean"}, "a": {"enum": [1, 2]}}, "required": ["z", "a"]}
    shared = {"seed": 1, "max_tokens": 60}
    constrained = {"prompt": "Hi", "structured_outputs": {"choice": ["yes", "no"]}, **shared}
    expected = post(tiny_server, COMPLETIONS, **constrained)["choices"][0]["text"]
    assert client.Complete(pb.CompletionRequest(**constrained)).choices[0].text == expected

    call = {"name": "pick", "arguments": '{"z": true}'}
    turns = [{"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}, {"role": "tool", "content": "no"}]
    tools = [{"type": "function", "function": {"name": "pick", "parameters": schema}}]
    named = {"type": "function", "function": {"name": "pick"}}
    whole = post(
        tiny_server, CHAT, messages=HI + turns, tools=tools, tool_choice=named, return_token_ids=True, **shared
    )
    request = pb.ChatRequest(
        messages=[*HI, turns[0] | {"tool_calls": [call | {"id": "1"}]}, turns[1]],
        tools=[{"name": "pick", "parameters": json.dumps(schema)}],
        tool_choice="function:pick",
        return_token_ids=True,
        **shared,
    )
    replies = list(stream := client.ChatStream(request, metadata=[("x-request-id", "grpc-1")]))
    pieces = [piece for reply in replies for piece in reply.choices[0].tool_calls]
    assert replies[0].prompt_token_ids == whole["prompt_token_ids"]
    (expected,) = whole["choices"][0]["message"]["tool_calls"]
    assert {"name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)} == expected["function"]
    assert (replies[-1].choices[0].finish_reason, dict(stream.trailing_metadata())) == (
        "tool_calls",
        {"x-request-id": "grpc-1"},
    )
    assert '"request_id":"grpc-1","client":"127.0.0.1","protocol":"grpc"' in tiny_server.log


def test_a_value_that_breaks_its_schema_is_an_error(client):
    tools = [{"name": "pair", "parameters": json.dumps(PAIR)}]
    for method in client.Chat, client.ChatStream:
        code, message = failure(method, pb.ChatRequest(messages=HI, tools=tools, tool_choice="required"))
        assert (code, "non-unique" in message) == ("INTERNAL", True)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 0, "n": 3, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "temperature": 0.7},
        {"seed": -(2**63), "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -1},
        {"seed": 1, "logit_bias": {5: 100}, "stop_token_ids": [5], "min_tokens": 3},
        {"seed": 2, "stop": ["e"], "include_stop_str_in_output": True, "skip_special_tokens": False},
    ],
)
@pytest.mark.parametrize("chat", [False, True])
def test_both_protocols_give_the_same_tokens(tiny_server, client, options, chat):
    body = options | {"max_tokens": 24, "return_token_ids": True} | ({"messages": HI} if chat else {"prompt": "Hé"})
    expected = post(tiny_server, CHAT if chat else COMPLETIONS, **body)
    request = (pb.ChatRequest if chat else pb.CompletionRequest)(**body)
    whole = [(client.Chat if chat else client.Complete)(request)]
    for replies in whole, list((client.ChatStream if chat else client.CompleteStream)(request)):
        for choice in expected["choices"]:
            parts = [part for reply in replies for part in reply.choices if part.index == choice["index"]]
            assert [token for part in parts for token in part.token_ids] == choice["token_ids"]
            assert "".join(part.text for part in parts) == (choice["message"]["content"] if chat else choice["text"])
            assert [part.finish_reason for part in parts] == [""] * (len(parts) - 1) + [choice["finish_reason"]]
        assert replies[0].prompt_token_ids == (expected if chat else expected["choices"][0])["prompt_token_ids"]
        assert (replies[0].model, replies[0].system_fingerprint) == (expected["model"], expected["system_fingerprint"])
        assert replies[-1].usage.completion_tokens == expected["usage"]["completion_tokens"]
        assert replies[-1].usage.prompt_tokens == expected["usage"]["prompt_tokens"]


def test_a_prompt_is_scored_as_over_http(tiny_server, client):
    options = {"max_tokens": 0, "echo": True, "logprobs": 2}
    expected = tiny_server.complete([7, 80, 900], **options)["choices"][0]["logprobs"]
    first, *rest = client.Complete(pb.CompletionRequest(prompt_token_ids=[7, 80, 900], **options)).choices[0].logprobs
    assert not first.HasField("logprob")
    assert [token.logprob for token in rest] == expected["token_logprobs"][1:]
    assert [other.logprob for other in rest[0].top_logprobs] == list(expected["top_logprobs"][1].values())[:2]


def test_a_prediction_is_counted(client):
    request = {"prompt": "Hi", "max_tokens": 6, "logit_bias": {2068: 100}}
    text = client.Complete(pb.CompletionRequest(**request)).choices[0].text
    assert client.Complete(pb.CompletionRequest(prediction=text, **request)).usage.accepted_prediction_tokens == 6


def test_tokens_and_models(tiny_server, client, oracle):
    reply = client.Tokenize(pb.TokenizeRequest(messages=HI, chat_template_kwargs={"unused": [1, "two"]}))
    assert reply.tokens == oracle.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    assert client.Detokenize(pb.DetokenizeRequest(tokens=oracle.encode("żółć"))).prompt == "żółć"
    (card,) = (each for each in client.ListModels(pb.ListModelsRequest()).data if not each.parent)
    assert card == client.GetModel(pb.GetModelRequest(model=tiny_server.model))
    assert (card.id, card.kind, card.max_model_len) == (tiny_server.model, "language", 2048)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"model": "żółć" * 900, "prompt": "Hi"}, 404, "NOT_FOUND"),
        ({"prompt": "Hi", "temperature": 3.5}, 400, "INVALID_ARGUMENT"),
        ({"prompt": "Hi", "n": 0}, 400, "INVALID_ARGUMENT"),
        ({"prompt": "Hi", "logit_bias": {10**6: 1}}, 400, "INVALID_ARGUMENT"),
        ({"prompt": ""}, 400, "INVALID_ARGUMENT"),
        ({"prompt": "1" * 3000}, 400, "INVALID_ARGUMENT"),
        ({}, 400, "INVALID_ARGUMENT"),
    ],
)
def test_an_error_has_its_status_code_and_the_same_message_as_http(tiny_server, client, body, status, code):
    message = refusal(tiny_server.http.post(COMPLETIONS, json=body), status)["message"]
    for method in client.Complete, client.CompleteStream:
        assert failure(method, pb.CompletionRequest(**body)) == (code, message)


def test_invalid_input_that_is_specific_to_protobuf_is_refused(tiny_server, client):
    for options in {"temperature": float("nan")}, {"logit_bias": {1: float("inf")}}, {"prompt_token_ids": [1]}:
        assert failure(client.Complete, pb.CompletionRequest(prompt="Hi", **options))[0] == "INVALID_ARGUMENT"
    assert failure(client.Embed, pb.EmbedRequest(input=["Hi"])) == ("NOT_FOUND", "This server has no embedding model")
    with channel(tiny_server) as opened:
        raw = opened.unary_unary("/ltserve.v1.Inference/Complete")
        assert failure(raw, b"\xff\xff") == ("INVALID_ARGUMENT", "The message is not a valid CompletionRequest")
        assert "has no field 99" in failure(raw, pb.CompletionRequest(prompt="Hi").SerializeToString() + b"\x98\6\1")[1]
        for size, limit in (9 << 20, 8 << 20), (65 << 20, 64 << 20):
            code, message = failure(raw, pb.CompletionRequest(prompt="x" * size).SerializeToString())
            assert code == "RESOURCE_EXHAUSTED"
            assert str(limit) in message
    assert "Traceback" not in tiny_server.log


@pytest.mark.parametrize("ending", ["deadline", "cancel", "cancel stream"])
def test_a_call_that_ends_frees_its_request(tiny_server, client, ending):
    before = tiny_server.metric("generation_tokens_total")
    if ending == "deadline":
        assert failure(client.Complete, ENDLESS, timeout=0.3)[0] == "DEADLINE_EXCEEDED"
    else:
        call = client.Complete.future(ENDLESS) if ending == "cancel" else client.CompleteStream(ENDLESS)
        wait_until(lambda: tiny_server.metric("generation_tokens_total") > before)
        call.cancel()
    wait_until(lambda: not tiny_server.metric("num_requests_running") and not tiny_server.metric("kv_cache_usage_perc"))
    assert tiny_server.metric("generation_tokens_total") - before < ENDLESS.n * ENDLESS.max_tokens / 2
    assert "Traceback" not in tiny_server.log


def test_a_client_needs_nothing_but_reflection(tiny_server):
    with channel(tiny_server) as opened:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(opened))
        method = pool.FindServiceByName("ltserve.v1.Inference").methods_by_name["ChatStream"]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = opened.unary_stream("/ltserve.v1.Inference/ChatStream", request.SerializeToString, reply.FromString)
        assert list(call(request(messages=HI, max_tokens=3, ignore_eos=True)))[-1].usage.completion_tokens == 3


def test_the_python_example_runs(tiny_server):
    argv = [sys.executable, ROOT / "examples/grpc/chat.py", tiny_server.grpc_address, "Hi"]
    printed = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=60).stdout
    expected = post(tiny_server, CHAT, messages=HI, temperature=0, max_tokens=200)["choices"][0]["message"]["content"]
    assert printed.split() == expected.split()


def test_only_health_is_open_without_the_key(guarded):
    class Keyed(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=KEY), requests)

    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(guarded.channel, Keyed()))
    pool = descriptor_pool.DescriptorPool(database)
    paths = [
        f"/{name}/{each.name}" for name in database.get_services() for each in pool.FindServiceByName(name).methods
    ]
    paths.append("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")

    def ending_in(code, metadata):
        calls = {path: guarded.channel.unary_stream(path)(b"", timeout=2, metadata=metadata) for path in paths}
        return {path for path, call in calls.items() if drained(call) == code}

    def drained(call):
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    health = {path for path in paths if path.startswith("/grpc.health.v1.")}
    assert len(paths) >= 21
    for metadata in [], [("authorization", "Bearer use")], [("authorization", "user")]:
        assert ending_in("UNAUTHENTICATED", metadata) == set(paths) - health
    assert ending_in("PERMISSION_DENIED", KEY) == {path for path in paths if path.startswith("/ltserve.v1.Adapters/")}


def test_adapters_are_loaded_served_and_unloaded(guarded):
    adapters, client = stubs.AdaptersStub(guarded.channel), stubs.InferenceStub(guarded.channel)
    card = adapters.LoadAdapter(pb.LoadAdapterRequest(lora_name="mine", lora_path="one"), metadata=ADMIN)
    requests = [pb.CompletionRequest(model=model, prompt="Hi", temperature=0) for model in ("mine", card.parent)]
    tuned, base = (client.Complete(request, metadata=KEY) for request in requests)
    assert tuned.system_fingerprint == card.system_fingerprint != base.system_fingerprint
    assert tuned.choices[0].token_ids != base.choices[0].token_ids
    adapters.UnloadAdapter(pb.UnloadAdapterRequest(lora_name="mine"), metadata=ADMIN)
    assert failure(client.Complete, requests[0], metadata=KEY)[0] == "NOT_FOUND"


def test_with_a_certificate_neither_port_speaks_plain_text(guarded):
    secure = guarded.url.replace("http:", "https:")
    assert httpx.get(f"{secure}/health", verify=guarded.trust, trust_env=False).status_code == 200
    assert guarded.status("/health") is None
    with channel(guarded) as plain:
        assert failure(health_pb2_grpc.HealthStub(plain).Check, health_pb2.HealthCheckRequest())[0] == "UNAVAILABLE"


def test_a_bad_certificate_or_a_taken_port_is_refused(tiny_package):
    assert "a matching pair in PEM" in harness.refusal(
        "lt-serve", tiny_package, "--port", 0, "--ssl-certfile", __file__
    )
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        options = "--port", 0, "--grpc-port", taken.getsockname()[1]
        assert "cannot listen for gRPC" in harness.refusal("lt-serve", tiny_package, *options)


@pytest.mark.slow
def test_health_is_accurate_and_a_stream_survives_a_worker_crash_and_a_drain(tiny_package):
    request = pb.CompletionRequest(prompt="Hi", max_tokens=1500, ignore_eos=True, seed=3)
    with serving(tiny_package) as server, channel(server) as opened:
        client, health = stubs.InferenceStub(opened), health_pb2_grpc.HealthStub(opened)

        def status(service=""):
            return health.Check(health_pb2.HealthCheckRequest(service=service)).status

        expected, watch = client.Complete(request).choices[0].token_ids, health.Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == status("ltserve.v1.Inference") == SERVING
        assert failure(status, "nobody")[0] == "NOT_FOUND"
        stream = client.CompleteStream(request)
        replies = [next(stream)]
        server.worker().kill()
        wait_until(lambda: status() == NOT_SERVING)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Shutting down" in server.log)
        assert failure(client.Complete, request) == ("UNAVAILABLE", "The server is shutting down")
        assert status("liveness") == SERVING
        assert next(watch).status == NOT_SERVING
        assert [token for reply in [*replies, *stream] for token in reply.choices[0].token_ids] == expected
        assert server.process.wait(30) == 0
