"""Embeddings compared with sentence-transformers, several models in one server, and the Python API."""

import base64
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer

import ltserve
from ltserve.package.reader import Package
from ltserve.package.sources import TEXT_FILES
from ltserve.text.sentences import SentenceSettings
from tests import harness
from tests.adapters import make_adapter
from tests.harness import compile_package, serving, wait_until
from tests.serving.rpc import channel, pb, stubs
from tests.serving.wire import CHAT, HI, post, refusal

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDINGS = "/v1/embeddings"
WORDS = ["The", "Quick", "fox,", "żółć", "东京", "jumps", "42", "[SEP]", "naïve", "dogs.", "🙂", "it's\n"]
TEXTS = ["", "a", *(" ".join(random.Random(n).choices(WORDS, k=n)) for n in range(1, 120, 3))]
LONG = "word " * 300 + "and an ending that is cut off"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return compile_package(MINILM, tmp_path_factory.mktemp("minilm") / "minilm.pt2")


@pytest.fixture(scope="module")
def server(package, tiny_package):
    names = (word for name in ("embedder", "chat") for word in ("--served-model-name", name))
    with serving(package, tiny_package, tiny_package, *names) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MINILM, allow_patterns=list(TEXT_FILES))


def embed(server, texts, **options):
    reply = server.lenient.embeddings.create(model="embedder", input=texts, extra_body=options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


def assert_close(ours, expected):
    norms = np.linalg.norm(ours, axis=1), np.linalg.norm(expected, axis=1)
    np.testing.assert_allclose(*norms, rtol=2e-3)
    assert ((ours * expected).sum(1) / norms[0] / norms[1]).min() > 0.9999


def test_embeddings_match_sentence_transformers_and_are_batch_invariant(server, reference):
    together = embed(server, TEXTS)
    assert_close(together, reference.encode(TEXTS))
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(lambda text: embed(server, text), TEXTS))), together)
    assert np.array_equal(embed(server, ["a"] * 2048), together[[1] * 2048])


def test_every_encoding_gives_the_same_numbers(server, reference):
    reply = post(server, EMBEDDINGS, input=TEXTS[9])
    strictly = server.openai.embeddings.create(model="embedder", input=TEXTS[9], encoding_format="float")
    assert strictly.data[0].embedding == reply["data"][0]["embedding"]
    floats, ids = reply["data"][0]["embedding"], reference.tokenizer.encode(TEXTS[9])
    assert (reply["model"], reply["usage"]) == ("embedder", {"prompt_tokens": len(ids), "total_tokens": len(ids)})
    assert post(server, "/tokenize", model="embedder", prompt=TEXTS[9])["tokens"] == ids
    packed = post(server, EMBEDDINGS, input=[ids], encoding_format="base64", dimensions=384)["data"][0]["embedding"]
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == floats
    with channel(server) as opened:
        assert stubs.InferenceStub(opened).Embed(pb.EmbedRequest(input=[TEXTS[9]])).data[0].embedding == floats


def test_a_long_text_is_cut_only_when_asked(server, reference):
    error = refusal(server.http.post(EMBEDDINGS, json={"input": ["Hi", LONG]}))
    assert error["code"] == "context_length_exceeded"
    assert "is 256 tokens, but input 1 has 309" in error["message"]
    assert_close(embed(server, [LONG], truncate_prompt_tokens=-1), reference.encode([LONG]))
    assert np.array_equal(embed(server, [LONG], truncate_prompt_tokens=4), embed(server, ["word word"]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "`input` cannot be []"),
        ({"input": [[]]}, "Input 0 has no tokens"),
        ({"input": ["a", 1]}, "mixes token ids"),
        ({"input": [30522]}, "this model's are 0 to 30521"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": "a", "dimensions": 64}, "this model's embeddings have 384"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "use 3 to 256, or -1"),
        ({"input": "a", "encoding_format": "int8"}, "`encoding_format` cannot be"),
        ({"input": "a", "model": "chat"}, "'chat' is a language model"),
    ],
)
def test_a_bad_request_is_refused(server, body, message):
    assert message in refusal(server.http.post(EMBEDDINGS, json=body))["message"]


def test_several_models_are_chosen_by_name(server, tiny_package):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["kind"]) for card in cards] == [
        ("embedder", "embedding"),
        ("chat", "language"),
        ("tiny", "language"),
    ]
    first, second = (post(server, CHAT, model=model, messages=HI, seed=1, max_tokens=5) for model in (None, "tiny"))
    assert (first["model"], second["model"], first["choices"]) == ("chat", "tiny", second["choices"])
    assert (
        "is an embedding model"
        in refusal(server.http.post(CHAT, json={"model": "embedder", "messages": HI}))["message"]
    )
    assert "'embedder', 'chat', 'tiny'" in refusal(server.http.get("/v1/models/other"), 404)["message"]
    job = server.http.post("/v1/fine_tuning/jobs", json={"model": "tiny", "training_file": "file"})
    assert "Only the first language model, 'chat'" in refusal(job)["message"]
    metrics = server.http.get("/metrics").text
    assert metrics.count("# TYPE ltserve:num_requests_running") == 1
    assert metrics.count("ltserve:num_requests_running{") == 3
    assert "two models are named tiny" in harness.refusal("lt-serve", tiny_package, tiny_package, "--port", 0)


@pytest.mark.slow
def test_a_worker_crash_only_delays_requests(server):
    expected, before = embed(server, TEXTS), server.metric("batch_size_count")
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(embed, server, TEXTS * 10)
        wait_until(lambda: server.metric("batch_size_count") > before)
        server.workers()[0].kill()
        assert np.array_equal(pending.result(), np.tile(expected, (10, 1)))
    assert server.metric("worker_restarts_total") == 1


def test_options_for_language_models_are_refused(package, tmp_path):
    assert "--tp does not apply to an embedding model" in harness.refusal(
        "lt-compile", package, "--tp", 2, "-o", tmp_path / "x.pt2"
    )
    assert "needs a language model" in harness.refusal("lt-tune", package, "--data", __file__, "--dry-run")


@pytest.mark.slow
def test_another_family_with_every_pooling_and_a_prompt(folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "roberta", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
    torch.manual_seed(0)
    model = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=30522, pad_token_id=0, **sizes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1 if "LayerNorm.weight" in name else 0, std=0.15)
    model.half().float().save_pretrained(source)
    modes = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
    for name, content in {
        "1_Pooling/config.json": {"word_embedding_dimension": 48} | {f"pooling_mode_{mode}": True for mode in modes},
        "modules.json": json.loads((source / "modules.json").read_text())[:2],
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
    }.items():
        (source / name).write_text(json.dumps(content))
    with ltserve.load(source) as ours:
        vectors = ours.embed([*TEXTS, LONG], truncate=True)
    np.testing.assert_allclose(vectors, SentenceTransformer(str(source)).encode([*TEXTS, LONG]), atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}], "lists .*Dense"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "1_Pooling/config.json is not valid"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "not among the prompts"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(package, name, content, message):
    with pytest.raises(ltserve.LtserveError, match=message):
        SentenceSettings.load(Package.open(package).text_files() | {name: json.dumps(content).encode()})


def test_the_python_api_embeds_as_the_server_does(server, package):
    with ltserve.load(package) as model:
        assert np.array_equal(model.embed(TEXTS), embed(server, TEXTS))
        assert model.embed("Hi").shape == (384,)
        assert model.embed([]).shape == (0, 384)
        with pytest.raises(ltserve.LtserveError, match="a value of type int"):
            model.embed([101, 2000, 102])
        with pytest.raises(ltserve.LtserveError, match="no language model"):
            model.generate("Hi")


def test_the_python_api_generates_as_the_server_does(server, tiny_package, tiny_folder, tmp_path):
    options, others = {"seed": 5, "max_tokens": 20}, set(psutil.Process().children())
    expected = post(server, CHAT, messages=HI, return_token_ids=True, **options)["choices"][0]
    with ltserve.load(tiny_package, threads=1, adapters={"mine": make_adapter(tiny_folder, tmp_path)}) as model:
        with ThreadPoolExecutor(4) as pool:
            for answer in pool.map(lambda _: model.generate(HI, **options), range(4)):
                assert (answer.text, answer.token_ids) == (expected["message"]["content"], expected["token_ids"])
        assert "".join(model.stream(HI, **options)) == answer.text != model.generate(HI, adapter="mine", **options).text
        assert (
            model.generate("Hi", **options).text == server.complete("Hi", model="chat", **options)["choices"][0]["text"]
        )
        for invalid in {"temperature": float("nan")}, {"temprature": 1}, {"n": 2}, {"adapter": "other"}:
            with pytest.raises(ltserve.LtserveError):
                model.stream("Hi", **invalid)
        unfinished = model.stream("Hi", max_tokens=2000, ignore_eos=True)
        next(unfinished)
    assert set(psutil.Process().children()) == others
    with pytest.raises(ltserve.LtserveError, match="closed"):
        list(unfinished)
