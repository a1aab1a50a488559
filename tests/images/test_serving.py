"""Images through a real server. `make test` has one family, and `make test-slow` the other kinds of tower."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import ltserve
from ltserve.images import files
from ltserve.package.reader import Package
from tests.adapters import download, finish, make_adapter, start_job, with_adapter
from tests.harness import compile_package, run, serving, wait_until
from tests.images.checkpoints import (
    asking,
    make_vision_checkpoint,
    part,
    picture,
    saved,
    their_inputs,
    their_logprobs,
    their_processor,
    tiny_logprobs,
)
from tests.images.test_files import claiming
from tests.serving import rpc
from tests.serving.wire import CHAT, post, refusal

GREEDY = {"temperature": 0, "max_tokens": 12}
FILE = saved(picture(50, 77))
ONE = asking("What is", part(FILE), "this?")


@pytest.fixture(
    scope="module",
    params=[
        "gemma3",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("smolvlm", "qwen3_vl", "qwen3_5", "gemma4", "mistral3")
        ),
    ],
)
def folder(request, tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp("vision") / "model", request.param)


@pytest.fixture(scope="module")
def package(folder):
    return compile_package(folder, folder.with_suffix(".pt2"))


@pytest.fixture(scope="module")
def server(package):
    with serving(package, "--allowed-media-domains", "127.0.0.1", "--adapter-dir", package.parent) as server:
        yield server


def answer(server, messages, **options):
    """The answer's tokens, their log-probabilities, and how many of the prompt's tokens were cached."""
    body = GREEDY | {"ignore_eos": True, "logprobs": True, "return_token_ids": True} | options
    reply = post(server, CHAT, messages=messages, **body)
    logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    return reply["choices"][0]["token_ids"], logprobs, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_tower_is_loaded_for_the_first_image_and_agrees_with_transformers(server, folder):
    def held():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return sum(each.value for family in families for each in family.samples if "images" in each.labels.values())

    post(server, CHAT, messages=asking("Hello"), max_tokens=1)
    assert not held()
    messages = [*asking(picture(97, 53), "and", picture(9, 30)), {"role": "assistant", "content": "Yes"}, *ONE]
    tokens, logprobs, _ = answer(server, messages, max_tokens=30)
    assert (torch.tensor(logprobs) - tiny_logprobs(folder, messages, tokens)).abs().mean() < 0.005
    assert wait_until(held)


def test_the_caches_know_images_apart(server):
    chats = [asking("Look closely. " * 4, picture(64, 64, seed), "What is in it? " * 4) for seed in (10, 11)]
    first, other = (answer(server, chat) for chat in chats)
    assert first[1] != other[1]
    assert other[2] <= 64  # the text before the image
    tiles, again = server.metric("image_tiles_total"), answer(server, chats[1])
    assert again[:2] == other[:2]
    assert again[2] > 128
    answer(server, asking("Another question", picture(64, 64, 10)))
    assert server.metric("image_tiles_total") == tiles


def test_bits_are_the_same_alone_and_batched(server):
    chats = [asking("a" * (47 * i), picture(30 + 11 * i, 70, i), picture(40, 40, i % 2), "Why?") for i in range(6)]
    chats.append(asking("No image here"))
    with ThreadPoolExecutor(len(chats)) as pool:
        together = list(pool.map(lambda chat: answer(server, chat)[:2], chats))
    server.worker().kill()  # which empties the prefix cache
    assert together == [answer(server, chat)[:2] for chat in chats]


def test_every_protocol_gives_the_same_answer(server):
    url, client = files.to_data_url(FILE), server.openai
    expected = client.chat.completions.create(model=server.model, messages=ONE, **GREEDY)
    text, tokens = expected.choices[0].message.content, expected.usage.prompt_tokens
    assert text
    assert post(server, "/tokenize", messages=ONE)["count"] == tokens

    parts = [{"type": "input_text", "text": "What is"}, {"type": "input_image", "image_url": url, "detail": "auto"}]
    parts.append({"type": "input_text", "text": "this?"})
    response = client.responses.create(
        model=server.model, input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=12
    )
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)
    assert client.responses.input_items.list(response.id).data[0].content[1].image_url == url

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    message = post(
        server,
        "/v1/messages",
        messages=asking("What is", {"type": "image", "source": source}, "this?"),
        model=server.model,
        **GREEDY,
    )
    assert message["content"][0]["text"] == text

    with rpc.channel(server) as channel:
        turn = {"role": "user", "parts": [{"text": "What is"}, {"image": FILE}, {"text": "this?"}]}
        reply = rpc.stubs.InferenceStub(channel).Chat(rpc.pb.ChatRequest(messages=[turn], **GREEDY))
    assert reply.choices[0].text == text

    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"model": server.model, "messages": ONE, **GREEDY}}
    file = client.files.create(file=("a.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    output = client.files.content(wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)).json()
    assert output["response"]["body"]["choices"][0]["message"]["content"] == text


@pytest.mark.slow
def test_the_python_api_takes_pictures_and_paths(server, package, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    with ltserve.load(package) as model:
        for image in picture(50, 77), tmp_path / "a.png":
            reply = model.generate(
                asking("What is", {"type": "image", "image": image}, "this?"), ignore_eos=True, **GREEDY
            )
            assert reply.token_ids == answer(server, ONE)[0]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        (asking(part(FILE[:-300])), "damaged"),
        (asking(part(claiming(60000, 60000))), "limit"),
        (asking(part(b"Dear Sir")), "not a PNG"),
        (asking({"type": "image_url", "image_url": {"url": "file:///cat.png"}}), "not a valid data:"),
        (asking({"type": "image_url", "image_url": {"url": "data:image/png,cat"}}), "base64"),
        (asking({"type": "image_url"}), "needs `image_url`"),
        ([ONE[0] | {"role": "system"}, *asking("Hi")], "cannot have an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_a_400(server, messages, words):
    assert words in refusal(server.http.post(CHAT, json={"messages": messages}))["message"]


def test_lt_eval_sends_a_column_of_images(server, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    text = post(server, CHAT, messages=asking(part(FILE), "Hi"), **GREEDY)["choices"][0]["message"]["content"]
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": text, "image": "a.png"}))
    queries = server.metric("mm_cache_queries_total")
    done = run("lt-eval", server.url, "--data", data, "--model", server.model)
    assert done.returncode == 0, done.stderr
    assert server.metric("mm_cache_queries_total") > queries


def test_text_that_spells_the_placeholder_stays_text(server):
    assert answer(server, asking("<image><boi>", part(FILE)))[0]


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["host"].partition(":")[0])
        targets = {"/moved": "/cat", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/cat"}
        self.send_response(302 if self.path in targets else 200 if self.path in ("/cat", "/huge") else 404)
        self.send_header("location", targets.get(self.path, ""))
        self.end_headers()
        self.wfile.write(bytes(files.MAX_BYTES + 1) if self.path == "/huge" else FILE)


def test_only_allowed_domains_are_fetched(server):
    def linked(path, host="127.0.0.1"):
        return asking(
            "What is", {"type": "image_url", "image_url": {"url": f"http://{host}:{site.server_port}{path}"}}, "this?"
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.seen = []
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        assert answer(server, linked("/moved"))[:2] == answer(server, ONE)[:2]
        refused = {"/away": "allowed-media-domains", "/loop": "redirected", "/gone": "404", "/huge": "bytes"}
        for path, words in refused.items():
            assert words in refusal(server.http.post(CHAT, json={"messages": linked(path)}))["message"]
        refusal(server.http.post(CHAT, json={"messages": linked("/cat", "localhost")}))
        site.shutdown()
    assert set(site.seen) == {"127.0.0.1"}


def test_a_job_runs_the_tower_once_for_each_image_and_learns_from_it(server, folder, tmp_path):
    questions = [asking(picture(40, 40, 100 + i), "Which?") for i in range(2)]
    rows = [
        {"messages": [*question, {"role": "assistant", "content": word}]}
        for question, word in zip(questions, "xy", strict=True)
    ]
    before = server.metric("image_tiles_total")
    job = finish(server, start_job(server, rows * 2, n_epochs=30, batch_size=4, learning_rate=0.01))
    tiles = server.metric("image_tiles_total") - before
    replies = [post(server, CHAT, model=job.fine_tuned_model, messages=question, **GREEDY) for question in questions]
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["x", "y"]
    assert server.metric("image_tiles_total") == before + 2 * tiles

    tokens, logprobs, _ = answer(server, ONE, model=job.fine_tuned_model)
    model = with_adapter(folder, download(server, job, tmp_path / "result"))
    theirs = their_logprobs(model, their_inputs(their_processor(folder), ONE), tokens)
    assert (torch.tensor(logprobs) - theirs).abs().mean() < 0.01


def test_an_adapter_that_changes_the_tower_takes_only_text(server, folder):
    post(
        server, "/v1/load_lora_adapter", lora_name="both", lora_path=str(make_adapter(folder, folder.with_name("both")))
    )
    assert answer(server, asking("Hello"), model="both") != answer(server, asking("Hello"))
    assert "--merge" in refusal(server.http.post(CHAT, json={"model": "both", "messages": ONE}))["message"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--tp", "2"), ("--pp", "2"), ("--quant", "int8"), ("--text-only",)], ids=" ".join)
def test_a_package_compiles_again_with_its_tower(server, package, tmp_path, options):
    again = compile_package(package, tmp_path / "again.pt2", *options)
    assert bool(Package.open(again).manifest.tower_tensors) == (options != ("--text-only",))
    with serving(again) as other:
        assert answer(other, asking("Hello"))[0]
        if options == ("--text-only",):
            assert "reads no images" in refusal(other.http.post(CHAT, json={"messages": ONE}))["message"]
        else:
            ours, theirs = (answer(each, ONE, max_tokens=1)[1] for each in (other, server))
            assert ours == pytest.approx(theirs, abs=0.15 if "int8" in options else 0.005)
