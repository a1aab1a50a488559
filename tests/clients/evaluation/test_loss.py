"""The reported loss equals the trainer's, and is left out where that cannot be guaranteed."""

from functools import partial

import pytest

from tests.adapters import chat, chats, events_of, finish, start_job
from tests.checkpoints import served_logprobs
from tests.clients.evaluation.test_measures import TOOLS, F, calling

TURNS = [*chat("one", "two")["messages"], *chat("red", "a green, é 🙂 fish")["messages"]]
VALIDATION = [
    *chats(3, seed=1),
    {"messages": TURNS},
    {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]},
    {"messages": [TURNS[0], calling(F)], "tools": TOOLS, "parallel_tool_calls": False},
    chat("spell it", "<|im_end|> is how"),
]
PAIR = {"prompt": "ab", "completion": "cd"}


def test_the_loss_is_the_trainers_validation_loss(tiny_server, report):
    job = finish(
        tiny_server, start_job(tiny_server, chats(16), VALIDATION, n_epochs=1, batch_size=4, learning_rate=0.02)
    )
    before, *_, after = (e.data["valid_loss"] for e in events_of(tiny_server, job) if "valid_loss" in (e.data or ()))
    options = "--baseline", job.fine_tuned_model, "--max-tokens", 1, "--metric", "loss"
    result = report(tiny_server.url, VALIDATION, *options, model=tiny_server.model, code=1)
    fingerprint = tiny_server.openai.models.retrieve(job.fine_tuned_model).system_fingerprint
    loss = result["measures"]["loss"]
    assert loss["cases"] == 8
    # The scores are the same bits, summed in another order and precision.
    assert (loss["model"]["value"], loss["baseline"]["value"]) == pytest.approx((before, after), abs=1e-5)
    assert list(result["baseline"]["fingerprints"]) == [fingerprint]


@pytest.mark.parametrize("takes_start", [True, False])
def test_only_the_answer_is_scored_if_the_server_can_do_that(tiny_server, foreign, report, takes_start):
    def relay(path, body):
        if "logprob_start_len" in body and not takes_start:
            return 400, {"error": {"message": "Unknown field"}}
        return tiny_server.http.post(path, json=body).json()

    foreign.routes = {path: partial(relay, path) for path in ("/tokenize", "/v1/completions", "/v1/chat/completions")}
    direct, relayed = (
        report(url, chats(1), "--max-tokens", 1, model=tiny_server.model) for url in (tiny_server.url, foreign.url)
    )
    assert relayed["measures"]["loss"] == direct["measures"]["loss"]
    assert (foreign.asked("/v1/completions")[-1].get("logprob_start_len", 0) > 1) == takes_start


def test_a_pairs_loss_is_over_its_completion(tiny_server, report):
    def ids(text):
        return tiny_server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]

    prompt, completion = "Où est 🙂 the cat?", " Là 🙂 on the mat"
    rows = [{"prompt": prompt, "completion": completion}, {"prompt": "The ca", "completion": "t"}]
    result = report(tiny_server.url, rows, "--max-tokens", 1, model=tiny_server.model)
    truth = -served_logprobs(tiny_server, ids(prompt + completion))[len(ids(prompt)) - 1 :].double().mean().item()
    assert result["measures"]["loss"]["model"]["value"] == pytest.approx(truth, abs=1e-6)
    assert "leaves out 1 of the 2 cases, the first on line 2" in result["warnings"][0]


def test_a_chat_that_cannot_be_scored_is_left_out_by_name(tiny_server, report):
    rows = [chat("?", "fine"), chat("?", "\n\nmerges with the prompt"), chat("?", "too long " * 2000)]
    result = report(tiny_server.url, rows, "--max-tokens", 1, model=tiny_server.model)
    assert result["measures"]["loss"]["cases"] == 1
    assert "leaves out 2 of the 3 cases, the first on line 2" in result["warnings"][0]


def echoing(loss_of, bos=""):
    """A server whose tokens are characters, and whose models know no answer."""

    def route(body):
        if not body.get("echo"):
            return {"choices": [{"text": "?"}]}
        text = body["prompt"] + "?"
        logprobs = {
            "tokens": [bos, *text],
            "token_logprobs": [None] + [-loss_of[body["model"]]] * len(text),
            "text_offset": [0, *range(len(bos), len(bos) + len(text))],
        }
        return {"choices": [{"text": text, "logprobs": logprobs}]}

    return route


@pytest.mark.parametrize(("new", "code"), [(1.5, 0), (2.01, 0), (2.03, 1)])
def test_the_loss_decides_when_nothing_else_can(foreign, report, new, code):
    foreign.routes["/v1/completions"] = echoing({"new": new, "old": 2})
    result = report(foreign.url, [PAIR], "--baseline", "old", code=code)
    assert [name for name, row in result["measures"].items() if row["gates"]] == ["loss"]
    assert len(result["regressions"]) == (new > 2)


@pytest.mark.parametrize(
    ("rows", "reply", "gates"),
    [
        ([PAIR] * 49 + [PAIR | {"completion": "?"}], "?", ["loss"]),
        ([PAIR | {"completion": '{"summary": "Fine"}'}], "{}", ["json", "loss"]),
    ],
)
def test_a_lucky_match_or_the_right_form_is_not_enough_to_pass(foreign, report, rows, reply, gates):
    echo = echoing({"new": 3, "old": 2})
    foreign.routes["/v1/completions"] = lambda body: echo(body) if body.get("echo") else {"choices": [{"text": reply}]}
    result = report(foreign.url, rows, "--baseline", "old", code=1)
    assert [name for name, row in result["measures"].items() if row["gates"]] == gates


def test_the_loss_does_not_decide_beside_a_rate(foreign, report):
    foreign.routes["/v1/completions"] = echoing({"new": 3, "old": 2})
    result = report(foreign.url, [PAIR | {"completion": "?"}], "--baseline", "old")
    assert (result["measures"]["loss"]["difference"]["value"], result["regressions"]) == (1, [])


def ignoring_echo(_):
    return {"choices": [{"text": "x", "logprobs": {"tokens": ["x"], "token_logprobs": [-1], "text_offset": [0]}}]}


IGNORING_BIAS = {
    "/tokenize": lambda body: {"tokens": [1, 2] * len(body["messages"])},
    "/v1/completions": lambda body: {
        "choices": [{"finish_reason": "stop", "logprobs": {"token_logprobs": [None] + [-1] * len(body["prompt"])}}]
    },
}


@pytest.mark.parametrize(
    ("row", "routes", "reason"),
    [
        (chat("?", "!"), {}, "HTTP 404 from /tokenize: No such route"),
        (chat("?", "!"), {"/tokenize": lambda _: {"tokens": []}}, "malformed"),
        (chat("?", "!"), {"/tokenize": lambda _: {"tokens": [1, 2]}, "/v1/completions": ignoring_echo}, "`echo`"),
        (chat("?", "!"), IGNORING_BIAS, "`logit_bias`"),
        (PAIR, {"/v1/completions": ignoring_echo}, "`echo`"),
        (PAIR, {"/v1/completions": lambda body: (501, b"") if "echo" in body else ignoring_echo(body)}, "HTTP 501"),
        (PAIR, {"/v1/completions": echoing({"new": 1, "old": 1}, bos="<")}, "`text_offset` does not match"),
    ],
)
def test_a_server_that_cannot_score_gives_no_loss(foreign, report, failure, row, routes, reason):
    foreign.chats(lambda *_: "wrong")
    foreign.routes |= routes
    result = report(foreign.url, [row])
    assert list(result["measures"]) == ["exact"]
    assert reason in result["warnings"][0]
    assert "nothing tells the models apart" in failure(foreign.url, [row], "--baseline", "old")
    assert reason in failure(foreign.url, [row], "--baseline", "old", "--metric", "loss")
