"""What is asked, how a reply is judged, and the intervals."""

import json

import numpy as np
import pytest
from scipy import stats

from ltserve.clients.evaluation import intervals
from tests.adapters import chat, jsonl, preference

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def calling(*calls):
    made = [{"id": "1", "type": "function", "function": {"name": name, "arguments": text}} for name, text in calls]
    return {"role": "assistant", "tool_calls": made}


def saying(text):
    return {"role": "assistant", "content": text}


F, G = ("f", '{"a": 1, "b": [true]}'), ("g", "")


@pytest.mark.parametrize(
    ("expected", "given", "tools", "scores"),
    [
        (saying("Yes "), "\nYes", None, {"exact": 1}),
        (saying("Yes"), "yes", None, {"exact": 0}),
        (saying("42"), "42", None, {"exact": 1}),
        (saying("{}"), '{"b": []}', None, {"exact": 0, "json": 1}),
        (saying("[1]"), "[NaN]", None, {"exact": 0, "json": 0}),
        (saying("[1]"), "1", None, {"exact": 0, "json": 0}),
        pytest.param(saying("[1]"), "[" * 9999, None, {"exact": 0, "json": 0}, id="deep"),
        (saying("No"), "No", TOOLS, {"exact": 1, "tool": 1}),
        (saying("No"), calling(F), TOOLS, {"exact": 0, "tool": 0}),
        (calling(F), "No", TOOLS, {"tool": 0, "arguments": 0}),
        (calling(F, G), calling(("g", {}), ("f", '{"b":[true],"a":1.0}')), TOOLS, {"tool": 1, "arguments": 1}),
        (calling(F), calling(("f", '{"a": 1, "b": [1]}')), TOOLS, {"tool": 1, "arguments": 0}),
        (calling(F), calling(("f", '{"a": 1')), TOOLS, {"tool": 1, "arguments": 0}),
        (calling(F), calling(F, F), TOOLS, {"tool": 0, "arguments": 0}),
        (calling(F), calling(("g", F[1])), TOOLS, {"tool": 0, "arguments": 0}),
    ],
)
def test_a_reply_is_judged_by_the_measures_that_apply(foreign, report, expected, given, tools, scores):
    foreign.chats(lambda *_: given)
    result = report(foreign.url, [{"messages": [{"role": "user", "content": "?"}, expected], "tools": tools}])
    assert {name: row["model"]["value"] for name, row in result["measures"].items()} == scores
    assert result["verdict"] == "measured"


def test_each_weighted_answer_is_asked_for_with_the_true_history(foreign, report):
    foreign.chats(lambda *_: "Better")
    foreign.routes["/v1/completions"] = lambda _: {"choices": [{"text": "b", "finish_reason": "length"}]}
    question, result = {"role": "user", "content": "?"}, {"role": "tool", "content": "3", "tool_call_id": "1"}
    turns = [question, saying("Poor") | {"weight": 0}, question, calling(("f", {"a": 1})), result, saying("é" * 100)]
    options = {"tools": TOOLS, "parallel_tool_calls": False, "chat_template_kwargs": {"brief": True}}
    rows = [{"messages": turns} | options, preference("Which?", "Better", "Worse"), {"prompt": "a", "completion": " b"}]
    windows = b"\xef\xbb\xbf" + jsonl(rows).replace(b"\n", b"\r\n\r\n")
    found = report(foreign.url + "/v1/", windows, "--concurrency", 1, "--api-key", "sesame")

    first, second, third = foreign.asked("/v1/chat/completions")
    assert first["messages"] == [question, saying("Poor"), question]
    history = [*first["messages"], calling(("f", json.dumps({"a": 1}))) | {"content": ""}, result]
    assert second == {"model": "new", "messages": history, "temperature": 0, "max_tokens": 200 + 64} | options
    assert third["messages"] == [{"role": "user", "content": "Which?"}]
    assert foreign.asked("/v1/completions")[-1] == {"model": "new", "prompt": "a", "temperature": 0, "max_tokens": 66}
    assert foreign.authorization == "Bearer sesame"
    assert (found["lines"], found["cases"], found["model"]["cut_replies"]) == (3, 4, 1)
    assert found["measures"]["exact"]["model"]["value"] == 2 / 3

    report(foreign.url, [chat("?", "!")], "--max-tokens", 7)
    assert foreign.asked("/v1/chat/completions")[-1]["max_tokens"] == 7


@pytest.mark.parametrize(("correct", "count"), [(0, 1), (3, 10), (50, 50), (640, 700)])
def test_wilsons_interval_is_scipys(correct, count):
    truth = stats.binomtest(correct, count).proportion_ci(method="wilson")
    assert intervals.wilson(correct / count, count) == pytest.approx(tuple(truth), abs=1e-12)


def test_the_bootstrap_is_scipys_and_draws_whole_lines():
    random = np.random.default_rng(1)
    weights = random.integers(1, 30, 300)
    values = random.normal(weights / 10)

    def mean(values, weights, axis):
        return np.average(values, axis, weights)

    truth = stats.bootstrap((values, weights), mean, paired=True, method="percentile", rng=random).confidence_interval
    ours = intervals.bootstrap(values, weights, range(300))
    # An end from 2,000 draws has a standard error of 1.5% of the width. A 90% interval's would be 8% away.
    assert ours == pytest.approx(tuple(truth), abs=0.04 * (truth.high - truth.low))
    assert intervals.bootstrap(*(np.repeat(each, 5) for each in (values, weights, range(300)))) == pytest.approx(ours)
    assert intervals.bootstrap([0, 1], [1, 1], [7, 7]) is None
