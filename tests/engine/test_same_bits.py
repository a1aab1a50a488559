"""The same request gives the same tokens and log-probabilities, to the bit, whatever else is going on."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import in_flight, memory_for, serving, suspended, wait_until

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
COMMON = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3, "return_token_ids": True}
STYLES = [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.95, "seed": 7, "repetition_penalty": 1.1}]


def prompt(style):
    return PROSE[2000 * style : 2000 * style + 1500]  # past one attention span and one prefill chunk


def ask(server, style):
    reply = server.complete(prompt(style), **COMMON, **STYLES[style])
    (choice,) = reply["choices"]
    bits = choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    return bits, reply


@pytest.fixture(scope="module")
def alone(smol_package):
    with serving(smol_package, "--threads", 2) as server:
        answers = [ask(server, style) for style in range(2)]
    assert all(reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0 for _, reply in answers)
    assert all(reply["usage"]["prompt_tokens"] > 256 for _, reply in answers)
    return [bits for bits, _ in answers]


def test_among_others_and_on_a_warm_prefix(smol_server, alone):
    with ThreadPoolExecutor(17) as pool:
        others = [
            pool.submit(smol_server.complete, PROSE[5000 + 90 * i :][: 20 + 9 * i], max_tokens=50 + i, ignore_eos=True)
            for i in range(15)
        ]
        wait_until(lambda: smol_server.metric("num_requests_running") == 15)
        assert list(pool.map(lambda style: ask(smol_server, style)[0], range(2))) == alone
        assert all(other.result() for other in others)
    for style in range(2):
        bits, reply = ask(smol_server, style)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
        assert bits == alone[style]


@pytest.mark.parametrize("style", range(2))
def test_scoring_the_output_as_a_prompt(smol_server, alone, style):
    ids = smol_server.http.post("/tokenize", json={"prompt": prompt(style)}).json()["tokens"]
    tokens, logprobs, _ = alone[style]
    scored = smol_server.complete(ids + tokens, max_tokens=0, echo=True, logprobs=0)
    assert scored["choices"][0]["logprobs"]["token_logprobs"][len(ids) :] == logprobs


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 5])
def test_at_another_thread_count(smol_package, alone, threads):
    with serving(smol_package, "--threads", threads) as server:
        assert [ask(server, style)[0] for style in range(2)] == alone
        assert f"{threads} threads" in server.log


def test_after_preemption(smol_package, smol_server, alone):
    for style in range(2):
        length = smol_server.http.post("/tokenize", json={"prompt": prompt(style)}).json()["count"]
        # Room for our request and the older one's first block: when that one grows, ours is preempted.
        blocks = -(-(length + 40) // 32)
        memory = memory_for(smol_package, blocks)
        with serving(smol_package, "--memory", memory) as server, ThreadPoolExecutor(2) as pool:
            with suspended(server):  # or the older one might outgrow its block before ours arrives
                older = pool.submit(server.complete, [100], max_tokens=90, ignore_eos=True)
                wait_until(lambda: server.metric("num_requests_running"))
                ours = pool.submit(ask, server, style)
                wait_until(lambda: in_flight(server) == 2)
            assert ours.result()[0] == alone[style]
            assert older.result()["usage"]["completion_tokens"] == 90
            assert server.metric("num_preemptions_total") > 0
            wait_until(lambda: re.search(r'"preemptions":[1-9]', server.log))
            assert server.metric("kv_cache_usage_perc") == 0
