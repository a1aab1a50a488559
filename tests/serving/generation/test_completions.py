import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.harness import SMOL
from tests.serving.wire import COMPLETIONS, deltas, post, stream

EOS = 2
SEEDED = {"prompt": "Once upon a time", "max_tokens": 24, "seed": 1, "ignore_eos": True, "return_token_ids": True}


def first(server, **body):
    return post(server, COMPLETIONS, **body)["choices"][0]


def random_ids(seed, count):
    return random.Random(seed).choices(range(300, 40000), k=count)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of this whole route
def test_the_sdk_gets_one_answer_streamed_and_not(smol_server):
    request = {"model": smol_server.model, "prompt": "The capital of France is", "temperature": 0}
    whole = smol_server.openai.completions.create(**request)
    assert whole.choices[0].text.startswith(" Paris")
    chunks = smol_server.lenient.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def test_characters_split_over_tokens_arrive_whole(tiny_server, oracle):
    bias = dict.fromkeys(oracle.encode("🦩") + oracle.encode("日") + oracle.encode("a"), 100)
    request = SEEDED | {"logit_bias": bias, "max_tokens": 2000}  # enough samples to spell the emoji ten times or so
    whole = first(tiny_server, **request)
    assert "🦩" in whole["text"]
    assert whole["text"] == oracle.decode(whole["token_ids"])
    assert "".join(delta["text"] for delta in deltas(stream(tiny_server, COMPLETIONS, **request))) == whole["text"]


def test_a_prompt_cut_inside_a_character_is_not_replayed(tiny_server, oracle):
    *begun, last = oracle.encode("🦩")
    request = {"prompt": oracle.encode("Repeat:") + begun, "max_tokens": 1, "logit_bias": {last: 100}}
    assert [delta["text"] for delta in deltas(stream(tiny_server, COMPLETIONS, **request))] == ["🦩"]
    assert first(tiny_server, **request, echo=True)["text"] == "Repeat:🦩"


@pytest.mark.parametrize("options", [None, {}, {"include_usage": True}])
def test_usage_comes_once_and_only_if_asked_for(tiny_server, options):
    chunks = stream(tiny_server, COMPLETIONS, **SEEDED, n=2, stream_options=options)
    if options:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == ([], 4, 48)
    assert all("usage" not in chunk and len(chunk["choices"]) == 1 for chunk in chunks)
    for index in range(2):
        reasons = [delta["finish_reason"] for delta in deltas(chunks, index)]
        assert reasons == [None] * (len(reasons) - 1) + ["length"]


def test_a_seed_fixes_the_text_in_any_batch(tiny_server):
    alone = first(tiny_server, **SEEDED)["text"]
    with ThreadPoolExecutor(9) as clients:
        texts = list(clients.map(lambda seed: first(tiny_server, **SEEDED | {"seed": seed})["text"], range(9)))
    assert texts[1] == alone
    assert len(set(texts)) == 9


def test_requests_without_a_seed_differ(tiny_server):
    request = SEEDED | {"seed": None, "prompt": ["Hi", "Hi"]}
    choices = [choice for _ in range(2) for choice in post(tiny_server, COMPLETIONS, **request)["choices"]]
    assert len({choice["text"] for choice in choices}) == 4


def test_choices_are_ordered_by_prompt_and_each_prompt_counts_once(tiny_server, oracle):
    prompts = ["Once upon a time", "Hi"]
    reply = post(tiny_server, COMPLETIONS, **SEEDED | {"prompt": prompts, "n": 3})
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert len({choice["text"] for choice in reply["choices"][:3]}) == 3
    for prompt, choice in zip(prompts, reply["choices"][::3], strict=True):
        assert choice["prompt_token_ids"] == oracle.encode(prompt)
        assert choice["text"] == first(tiny_server, **SEEDED | {"prompt": oracle.encode(prompt)})["text"]
    assert [reply["usage"][key] for key in ("prompt_tokens", "completion_tokens", "total_tokens")] == [5, 144, 149]


def test_usage_counts_cached_tokens(tiny_server):
    cold, warm = (post(tiny_server, COMPLETIONS, prompt=random_ids("cached", 300), n=2)["usage"] for _ in range(2))
    assert cold["prompt_tokens_details"]["cached_tokens"] == 0
    assert 150 < warm["prompt_tokens_details"]["cached_tokens"] < 300


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_across_tokens_ends_the_text(tiny_server, oracle, keep):
    free = first(tiny_server, **SEEDED)
    boundary = len(oracle.decode(free["token_ids"][:10]))
    stop = free["text"][boundary - 2 : boundary + 1]
    expected = free["text"].partition(stop)[0] + stop * keep
    request = SEEDED | {"stop": ["never this", stop], "include_stop_str_in_output": keep}
    whole = first(tiny_server, **request)
    assert (whole["text"], whole["finish_reason"]) == (expected, "stop")
    assert len(whole["token_ids"]) <= 11
    assert "".join(delta["text"] for delta in deltas(stream(tiny_server, COMPLETIONS, **request))) == expected


def test_text_held_for_a_stop_string_is_released_at_the_end(tiny_server, oracle):
    choice = first(tiny_server, prompt="Hi", max_tokens=3, stop="aaaab", logit_bias={oracle.encode("a")[0]: 100})
    assert (choice["text"], choice["finish_reason"]) == ("aaa", "length")


def test_stop_conditions(tiny_server, oracle):
    def outcome(token, **options):
        request = {"prompt": "Hi", "max_tokens": 5, "temperature": 0, "return_token_ids": True}
        choice = first(tiny_server, **request, logit_bias={token: 100}, **options)
        return choice["text"], len(choice["token_ids"]), choice["finish_reason"]

    (a,) = oracle.encode("a")
    assert outcome(EOS) == ("", 1, "stop")
    assert outcome(EOS, min_tokens=3)[1:] == (4, "stop")
    assert outcome(EOS, ignore_eos=True) == ("", 5, "length")
    assert outcome(EOS, ignore_eos=True, skip_special_tokens=False) == ("<|im_end|>" * 5, 5, "length")
    assert outcome(a, stop_token_ids=[a], ignore_eos=True) == ("", 1, "stop")
    assert outcome(a, stop="a", min_tokens=2) == ("aa", 3, "stop")


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-40}])
def test_each_filter_can_narrow_sampling_to_greedy(tiny_server, narrow):
    assert first(tiny_server, **SEEDED, **narrow) == first(tiny_server, **SEEDED, temperature=0)


@pytest.mark.parametrize("top_k", [0, -1, 10**9])
def test_top_k_can_be_off(tiny_server, top_k):
    assert first(tiny_server, **SEEDED, top_k=top_k) == first(tiny_server, **SEEDED)


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_each_penalty_breaks_a_loop(smol_server, penalty):
    request = {"prompt": "The cat sat on the mat. The cat sat on the", "temperature": 0, "max_tokens": 32}
    assert first(smol_server, **request, **{penalty: 2})["text"] != first(smol_server, **request)["text"]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompts_score_the_same_cold_and_warm(tiny_server, max_tokens):
    prompts = [random_ids(f"score {max_tokens} {i}", 200) for i in range(2)]
    request = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    cold = [first(tiny_server, prompt=prompt, **request)["logprobs"] for prompt in prompts]
    warm = post(tiny_server, COMPLETIONS, prompt=prompts, **request)
    assert [choice["logprobs"] for choice in warm["choices"]] == cold
    assert warm["usage"]["completion_tokens"] == 2 * max_tokens
    for scores in cold:
        assert {len(column) for column in scores.values()} == {200 + max_tokens}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert all(logprob < 0 for logprob in scores["token_logprobs"][1:])


def test_each_score_belongs_to_its_token(smol_server, oracle):
    text = "The quick brown fox jumps over the lazy dog, and then it sleeps."
    ids = torch.tensor(oracle.encode(text))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1)
    scores = first(smol_server, prompt=text, echo=True, logprobs=1, max_tokens=0)["logprobs"]
    # 0.05 is the worst error that the project allows against fp32.
    assert scores["token_logprobs"][1:] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=0.05)
    assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(
        expected.amax(1).tolist(), abs=0.05
    )


def test_scores_survive_json_bit_for_bit(tiny_server):
    made = first(tiny_server, **SEEDED, logprobs=0)
    ids = made["prompt_token_ids"] + made["token_ids"]
    scored = first(tiny_server, prompt=ids, echo=True, logprobs=0, max_tokens=0)["logprobs"]["token_logprobs"]
    assert scored[-24:] == made["logprobs"]["token_logprobs"]
    assert torch.tensor(scored[1:], dtype=torch.float32).tolist() == scored[1:]


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_streams_and_offsets_point_into_the_text(tiny_server, oracle, as_ids):
    text = "<|im_start|>Repeat: 🦩 żółć"
    bias = dict.fromkeys(oracle.encode(" one two three"), 100)
    request = SEEDED | {"prompt": oracle.encode(text) if as_ids else text, "echo": True, "logprobs": 2}
    whole = first(tiny_server, **request, logit_bias=bias)
    assert whole["prompt_token_ids"][0] == oracle.bos_token_id
    assert whole["text"] == text + oracle.decode(whole["token_ids"])
    scores = whole["logprobs"]
    for token, offset, top in zip(scores["tokens"], scores["text_offset"], scores["top_logprobs"], strict=True):
        assert token.startswith("bytes:\\x") or whole["text"].startswith(token, offset)
        assert top is None or (token in top and len(top) in (2, 3))

    streamed = deltas(stream(tiny_server, COMPLETIONS, **request, logit_bias=bias))
    assert "".join(delta["text"] for delta in streamed) == whole["text"]
    assert {key: [item for delta in streamed for item in delta["logprobs"][key]] for key in scores} == scores


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_the_choices_of_an_echoed_prompt_share_its_scores(tiny_server, max_tokens):
    prompts = [random_ids(40 + max_tokens, 200), random_ids(0, 5)]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    before = tiny_server.metric("iteration_tokens_total_sum")
    choices = tiny_server.complete(prompts, n=8, **options)["choices"]
    assert tiny_server.metric("iteration_tokens_total_sum") - before < 2 * 200
    alone = [tiny_server.complete(prompt, **options)["choices"][0] for prompt in prompts]
    assert choices == [alone[i // 8] | {"index": i} for i in range(16)]


@pytest.mark.parametrize("start", [1, 64, 65, 290, 299, 1000])
def test_scoring_only_a_prompts_end_uses_the_prefix_cache_and_changes_no_bit(tiny_server, start):
    def scored(**options):
        reply = tiny_server.complete(random_ids(start, 300), max_tokens=1, echo=True, logprobs=1, seed=1, **options)
        return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]

    (cold, _), (whole, _), (warm, usage) = scored(logprob_start_len=start), scored(), scored(logprob_start_len=start)
    start = min(start, 300)
    assert cold == warm == [None] * start + whole[start:]
    assert usage["cached_tokens"] == (start - 1) // 32 * 32
