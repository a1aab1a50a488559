"""Startup, a full queue, disconnects and shutdown. The tests suspend the worker to keep requests in flight."""

import random
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.harness import in_flight, serving, suspended, under, wait_until
from tests.serving.wire import COMPLETIONS, connect, deltas, events, open_stream, post, refusal, send_only

LONG = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}
SHORT = LONG | {"max_tokens": 20, "return_token_ids": True}

# Serves an engine that never arrives. A line on stdin fails it, as a compile might.
WITHOUT_AN_ENGINE = """
import socket, sys, threading
from concurrent.futures import Future
from ltserve.serving.server import serve
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import ServerOptions

engine = Future()
threading.Thread(target=lambda: engine.set_exception(LtserveError(input())), daemon=True).start()
try:
    serve(engine, ["model"], socket.socket(fileno=int(sys.argv[1])), ServerOptions(grpc_port=0))
except LtserveError as error:
    sys.exit(str(error))
"""


def token_count(response):
    return sum(len(delta["token_ids"]) for delta in deltas(events(response.read().decode())))


@pytest.fixture(scope="module")
def small_server(tiny_package):
    with serving(tiny_package, "--max-num-seqs", "1", "--max-waiting", "2") as server:
        yield server


def test_probes_answer_before_there_is_an_engine():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", WITHOUT_AN_ENGINE, str(listener.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, pass_fds=[listener.fileno()], **pipes) as process,
            httpx.Client(base_url=url, timeout=30, trust_env=False) as http,
        ):
            try:
                assert http.get("/live").status_code == 200
                for response in (http.get("/health"), http.get("/v1/models"), http.post(COMPLETIONS, json=SHORT)):
                    assert "starting" in refusal(response, 503)["message"]
                assert process.communicate("no such model\n", timeout=30)[1] == "no such model\n"
                assert process.returncode == 1
            finally:
                process.kill()


def test_a_full_queue_answers_429_and_admitted_requests_finish(small_server):
    with suspended(small_server):
        responses = [open_stream(small_server, **SHORT) for _ in range(5)]
        assert refusal(small_server.http.post(COMPLETIONS, json=SHORT), 429)["type"] == "rate_limit_error"
    admitted = [response for response in responses if response.status_code == 200]
    assert len(admitted) in (2, 3)  # two wait, and one may have begun to run
    for response in responses[len(admitted) :]:
        response.read()
        refusal(response, 429)
        assert response.headers["retry-after"]
    assert [token_count(response) for response in admitted] == [20] * len(admitted)


def test_more_choices_than_could_ever_queue_is_a_400(small_server):
    assert "at most 2" in refusal(small_server.http.post(COMPLETIONS, json=SHORT | {"n": 3}))["message"]


@pytest.mark.parametrize("streamed", [False, True])
def test_disconnecting_while_queued(small_server, streamed):
    wait_until(lambda: in_flight(small_server) == 0)
    before = small_server.metric("generation_tokens_total")
    with suspended(small_server):
        ahead = open_stream(small_server, **SHORT)
        with send_only(small_server, **LONG, stream=streamed):
            wait_until(lambda: in_flight(small_server) == 2)
        wait_until(lambda: in_flight(small_server) == 1)
    assert token_count(ahead) == 20
    assert small_server.metric("generation_tokens_total") - before == 20


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_disconnecting_while_running(smol_server, phase, streamed):
    def generated():
        return smol_server.metric("generation_tokens_total") - before

    wait_until(lambda: in_flight(smol_server) == 0)
    before = smol_server.metric("generation_tokens_total")
    prompt = random.Random(streamed).choices(range(300, 40000), k=4000) if phase == "prefill" else "Hi"
    with send_only(smol_server, **LONG | {"prompt": prompt}, stream=streamed) as client:
        wait_until(lambda: smol_server.metric("num_requests_running") if phase == "prefill" else generated())
        with suspended(smol_server):
            at_disconnect = generated()
            client.close()
            wait_until(lambda: in_flight(smol_server) == 0)
    wait_until(lambda: smol_server.metric("kv_cache_usage_perc") == 0)
    # In decode, the steps that the worker had already been sent may still count.
    assert generated() <= (0 if phase == "prefill" else at_disconnect + 20)


def test_a_stop_string_ends_the_generation_too(smol_server):
    before = smol_server.metric("generation_tokens_total")
    reply = post(smol_server, COMPLETIONS, **LONG | {"prompt": "1, 2, 3,"}, temperature=0, stop="6")
    assert reply["choices"][0]["text"] == " 4, 5, "
    wait_until(lambda: in_flight(smol_server) == 0)
    assert smol_server.metric("generation_tokens_total") - before < 20


def test_a_signal_drains(tiny_package):
    with serving(tiny_package) as server:
        with suspended(server):
            running = open_stream(server, **SHORT)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.http.get("/live").status_code == 200
            assert "shutting down" in refusal(server.http.post(COMPLETIONS, json=SHORT), 503)["message"]
        assert token_count(running) == 20
        assert server.process.wait(10) == 0


def test_a_second_signal_ends_streams_with_an_error(tiny_package):
    with serving(tiny_package) as server, suspended(server):
        running = open_stream(server, **SHORT)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        server.process.send_signal(signal.SIGINT)
        (event,) = events(running.read().decode())
        assert event["error"]["code"] == "unavailable"
        assert server.process.wait(10) == 0


def test_request_timeout_and_drain_timeout(tiny_package):
    with serving(tiny_package, "--request-timeout", 3, "--drain-timeout", 0.1) as server:
        with suspended(server):
            running = open_stream(server, **LONG)
            assert "--request-timeout, 3 s" in refusal(server.http.post(COMPLETIONS, json=LONG), 504)["message"]
            assert events(running.read().decode())[-1]["error"]["code"] == "timeout"
        assert server.metric("num_requests_running") == 0
        assert 'name="tiny",outcome="timeout",version="base"} 2.0' in server.http.get("/metrics").text
        with suspended(server):
            running = open_stream(server, **SHORT)
            server.process.terminate()
            assert events(running.read().decode())[-1]["error"]["code"] == "unavailable"


def test_the_connection_limit_leaves_descriptors_for_a_new_worker(tiny_package):
    with serving(tiny_package, launcher=under("ulimit -Sn 64; ulimit -Hn 200")) as server, ExitStack() as stack:
        expected = post(server, COMPLETIONS, **SHORT, seed=1)["choices"]
        connections = [stack.enter_context(connect(server)) for _ in range(250)]
        assert b"limit of 100 connections" in connections[-1].recv(1000)
        server.worker().kill()
        assert post(server, COMPLETIONS, **SHORT, seed=1)["choices"] == expected
