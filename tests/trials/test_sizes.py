"""Ten times the usual size. Times are printed and not judged; memory is."""

import asyncio
import contextlib
import json
import resource
import shutil
import time
from collections import Counter
from pydoc_data.topics import topics

import httpx
import psutil
import pytest
import transformers

from tests.adapters import CONFIG, chats, jsonl, latest_step, make_adapter, start_job
from tests.checkpoints import oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.harness import SMOL, compile_package, serving, under, wait_until
from tests.serving.wire import COMPLETIONS, post, refusal

ASK = {"prompt": "Hi", "max_tokens": 16, "seed": 1, "ignore_eos": True}


@contextlib.contextmanager
def costing(server, title, most_mib):
    """What all the server's processes may gain."""

    def size():
        return sum(each.memory_info().rss for each in (psutil.Process(server.process.pid), *server.workers())) >> 20

    before, began = size(), time.monotonic()
    yield
    print(f"\n{title}: {time.monotonic() - began:.1f} s, {(gained := size() - before):+} MiB")
    assert gained < most_mib


async def crowd(server, count):
    """Each client connects before any asks."""
    url, body = httpx.URL(server.url), json.dumps(ASK).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s"
    async with asyncio.timeout(300):
        connections = await asyncio.gather(*(asyncio.open_connection(url.host, url.port) for _ in range(count)))
        for _, writer in connections:
            writer.write(request % (len(body), body))
        replies = [await reader.read() for reader, _ in connections]
    for _, writer in connections:
        writer.close()
    return [(int(reply.split()[1]), json.loads(reply.partition(b"\r\n\r\n")[2])) for reply in replies]


def test_a_thousand_connections(tiny_package):
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with serving(tiny_package, "--no-log-requests", launcher=under("ulimit -Sn 1024")) as server:
        expected = server.complete(**ASK)["choices"]
        for count in 100, 1000:
            with costing(server, f"{count} connections", 100):
                replies = asyncio.run(crowd(server, count))
            assert all(reply.get("choices") == expected for _, reply in replies)
        with costing(server, "4000 connections", 200):
            statuses = Counter(status for status, _ in asyncio.run(crowd(server, 4000)))
        assert statuses.keys() == {200, 429}


def test_a_thousand_adapters(tiny_folder, tiny_package, tmp_path):
    first = make_adapter(tiny_folder, tmp_path / "adapters/first")
    config = json.loads((first / CONFIG).read_text())
    for i in range(1000):
        copy = shutil.copytree(first, first.with_name(str(i)))
        (copy / CONFIG).write_text(json.dumps(config | {"lora_alpha": 1 + i / 100}))
    options = "--no-log-requests", "--adapter-dir", first.parent, "--data-dir", tmp_path / "data"

    def score(i):
        return tuple(served_logprobs(server, [5, 6, 7], model=f"a{i}").tolist())

    with serving(tiny_package, *options) as server:
        scores = []
        for some in range(100), range(100, 900), range(900, 1000):
            with costing(server, f"loading and asking adapters {some.start} to {some.stop}", 50):
                for i in some:
                    post(server, "/v1/load_lora_adapter", lora_name=f"a{i}", lora_path=str(i))
                    scores.append(score(i))
        assert len(set(scores)) == 1000
    began = time.monotonic()
    with serving(tiny_package, *options) as server:
        print(f"a start with all of them: {time.monotonic() - began:.1f} s")
        assert len(server.openai.models.list().data) == 1001
        assert [score(i) for i in range(0, 1000, 37)] == scores[::37]


@pytest.mark.parametrize("lines", [10_000, 100_000])
def test_a_long_training_file(tiny_package, lines):
    rows = jsonl(chats(lines))
    with serving(tiny_package, "--no-log-requests") as server:
        with costing(server, f"{lines} lines, up to the third step", 600):
            job = start_job(server, rows)
            wait_until(lambda: server.complete(**ASK) and not time.sleep(1) and latest_step(server, job) >= 3, 500)
        assert server.jobs.cancel(job.id).status == "cancelled"


def test_a_prompt_at_the_full_context(smol_package):
    text = "".join(topics.values())[:100_000]  # Python's language reference: real prose that is always at hand
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)(text).input_ids[:8191]
    with serving(smol_package) as server:
        with costing(server, "8191 tokens", 300):  # their keys and values take 180 MiB
            served = served_logprobs(server, ids)
        assert refusal(server.http.post(COMPLETIONS, json={"prompt": [*ids, 5]}))["code"] == "context_length_exceeded"
    agree(served, oracle_logprobs(oracle(SMOL), ids))


def test_a_model_of_ten_times_the_size(tmp_path):
    source, ids = "HuggingFaceTB/SmolLM2-1.7B-Instruct", random_ids(200)
    with serving(compile_package(source, tmp_path / "large.pt2")) as server:
        served = served_logprobs(server, ids)
        assert server.worker().memory_info().rss < (tmp_path / "large.pt2").stat().st_size + (500 << 20)
    agree(served, oracle_logprobs(oracle(source), ids))
