"""Each package of the matrix meets adapters, speculation, a constraint, images, both protocols and training at once."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ltserve.spec.options import SIXTEEN_BIT
from tests.adapters import chats, download, everything, finish, make_adapter, start_job, with_adapter
from tests.checkpoints import VARIETIES, make_checkpoint, oracle, oracle_logprobs, served_logprobs, with_rounded_cache
from tests.harness import compile_package, refusal, serving
from tests.images.checkpoints import (
    FAMILIES,
    asking,
    make_vision_checkpoint,
    picture,
    their_inputs,
    their_logprobs,
    their_processor,
    with_byte_tokenizer,
)
from tests.quant.test_families import awq, gptq, quantized_copy
from tests.rounding import as_rounded
from tests.serving.rpc import channel, pb, stubs
from tests.serving.wire import CHAT, post
from tests.trials.matrix import BY_ARCHITECTURE, BY_TRAIT, LAYOUTS, POSSIBLE, READY_MADE, pairs, trait_pairs

IDS = torch.randint(64, 512, (200,), generator=torch.Generator().manual_seed(0)).tolist()
PATTERN = "[01]{24}"
PLAIN = {"max_tokens": 24, "seed": 3, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
ASKS = [
    PLAIN | {"prompt": " one two three" * 12},
    # A digit is a token, and this prompt has every three of them, so there is always an n-gram to draft.
    PLAIN | {"prompt": "0001011100" * 5, "structured_outputs": {"regex": PATTERN}, "ignore_eos": False},
    PLAIN | {"prompt": "Hi"},  # short, so that a draft model starts at once
]
QUESTION = asking("What is", picture(50, 77), "this?")
# So that a generated token is never taken for part of an image.
NO_MARKERS = dict.fromkeys(map(str, range(64)), -100)


def test_each_two_settings_meet():
    for pairs_of, cases in (trait_pairs, BY_TRAIT), (pairs, BY_TRAIT + BY_ARCHITECTURE):
        assert set().union(*map(pairs_of, cases)) == set().union(*map(pairs_of, POSSIBLE))


def test_whole_experts_need_a_mixture(tiny_folder, tmp_path):
    assert "--ep" in refusal("lt-compile", tiny_folder, "-o", tmp_path / "out.pt2", *LAYOUTS["ep2"])


def checkpoint(folder, architecture):
    """All have one tokenizer, so that any can draft for another."""
    if architecture in FAMILIES:
        return make_vision_checkpoint(folder, architecture)
    sizes = {name: size - 49152 + 512 for name, size in VARIETIES[architecture].items() if "vocab_size" in name}
    if architecture == "qwen2":
        sizes["hidden_size"] = 96  # so that its one KV head fills whole words of int4, as a real one does
    return with_byte_tokenizer(
        make_checkpoint(folder, architecture, **VARIETIES[architecture] | {"vocab_size": 512} | sizes)
    )


def compiled(case, folder, tmp_path):
    options = "--kv-dtype", case.kv_dtype, *LAYOUTS[case.layout]
    if case.weights in READY_MADE:
        source = quantized_copy(folder, tmp_path / "quantized", {"awq": awq, "gptq": gptq}[case.weights])
        return compile_package(source, tmp_path / "model.pt2", *options)
    return compile_package(folder, tmp_path / "model.pt2", "--quant", case.weights, *options)


@pytest.fixture
def speculation(case, once):
    """The options for the case's drafter."""
    if case.drafter == "ngram":
        return "--speculate", "ngram"

    def make(path):
        return compile_package(checkpoint(path.with_suffix(""), case.drafter), path)

    return "--draft-model", once(f"draft-{case.drafter}.pt2", make)


def over_http(server, model, ask):
    choice = server.complete(model=model, **ask)["choices"][0]
    assert "structured_outputs" not in ask or re.fullmatch(PATTERN, choice["text"])
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def over_grpc(server, model, ask):
    with channel(server) as opened:
        replies = stubs.InferenceStub(opened).CompleteStream(pb.CompletionRequest(model=model, **ask), timeout=120)
        scored = [token for reply in replies for choice in reply.choices for token in choice.logprobs]
    return [token.token_id for token in scored], [token.logprob for token in scored]


def about_an_image(server, model):
    settings = PLAIN | {"logprobs": True, "logit_bias": NO_MARKERS}
    (choice,) = post(server, CHAT, model=model, messages=QUESTION, **settings)["choices"]
    return choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]


def check_against(oracle_model, server, model, case, folder):
    """The oracle has our weights, and rounds keys and values as we do. With 16-bit weights nothing else is rounded.

    The other formats round activations to 8 bits, which gives medians of up to 0.055. It can also tip a router's
    near-tie for a few tokens, so the largest error says nothing.
    """
    theirs, exact = with_rounded_cache(oracle_model, case.kv_dtype), case.weights in SIXTEEN_BIT
    ours = served_logprobs(server, IDS, model=model)
    assert (ours - oracle_logprobs(theirs, IDS)).abs().median() < (0.001 if exact else 0.1)
    if case.architecture in FAMILIES:
        # The oracle's tower is not rounded, and FP8 magnifies that wherever it tips a key to the next value.
        tokens, logprobs = about_an_image(server, model)
        error = torch.tensor(logprobs) - their_logprobs(theirs, their_inputs(their_processor(folder), QUESTION), tokens)
        assert error.abs().median() < (0.005 if exact and case.kv_dtype == "auto" else 0.1)
    return ours


@pytest.mark.parametrize(
    "case", [*BY_TRAIT, *(pytest.param(case, marks=pytest.mark.slow) for case in BY_ARCHITECTURE)], ids="-".join
)
def test_everything_together(case, speculation, tmp_path):
    folder, reads_images = checkpoint(tmp_path / "model", case.architecture), case.architecture in FAMILIES
    package = compiled(case, folder, tmp_path)
    targets = everything(case.architecture) | {"exclude_modules": r".*(vision|visual|projector|connector).*"}
    adapter = make_adapter(folder, tmp_path / "adapter", r=2, **targets)
    rounded = as_rounded(folder, package, tmp_path / "rounded")
    rows = chats(8) + [{"messages": [*QUESTION, {"role": "assistant", "content": "a cat"}]}] * reads_images
    training = {"rows": rows, "n_epochs": 2, "batch_size": 4, "learning_rate": 0.02}

    with serving(package, "--adapter", f"theirs={adapter}", "--speculate", "off") as server:
        base = check_against(oracle(rounded), server, server.model, case, folder)
        check_against(with_adapter(rounded, adapter), server, "theirs", case, folder)
        asks = list(itertools.product([server.model, "theirs"], ASKS))
        alone = [over_http(server, *ask) for ask in asks]
        seen = reads_images and about_an_image(server, "theirs")
        job = finish(server, start_job(server, **training))
        ours = with_adapter(rounded, download(server, job, tmp_path / "tuned"))
        tuned = check_against(ours, server, job.fine_tuned_model, case, folder)
        assert (tuned - base).abs().mean() > 0.05

    with serving(package, "--adapter", f"theirs={adapter}", *speculation) as server:
        job = start_job(server, **training)
        with ThreadPoolExecutor(4) as pool:
            again = reads_images and pool.submit(about_an_image, server, "theirs")
            for protocol in over_grpc, over_http:
                assert list(pool.map(protocol, [server] * len(asks), *zip(*asks, strict=True))) == alone
        assert not reads_images or again.result() == seen
        assert torch.equal(served_logprobs(server, IDS, model=finish(server, job).fine_tuned_model), tuned)
        assert server.metric("spec_decode_num_draft_tokens_total")
        assert case.drafter == "ngram" or server.metric("spec_decode_num_draft_model_tokens_total")
        assert not server.metric("worker_restarts_total")
