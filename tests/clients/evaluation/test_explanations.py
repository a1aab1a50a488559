"""What a report says beyond its scores."""

import threading

import pytest

from ltserve.clients.terminal import escape_controls
from tests.adapters import chat, jsonl, preference
from tests.clients.evaluation.conftest import Foreign

SKEWED = [chat(str(i), "ham" if i < 10 else "spam") for i in range(12)]


def test_one_answer_to_everything_is_exposed(foreign, report, evaluate):
    foreign.chats(lambda *_: "ham")
    result = report(foreign.url, SKEWED)
    (labels,) = result["model"]["classes"]
    assert labels["rows"] == {
        "ham": {"cases": 10, "precision": 10 / 12, "recall": 1, "f1": 20 / 22},
        "spam": {"cases": 2, "precision": None, "recall": 0, "f1": 0},
    }
    assert labels["confusion"] == {"ham": {"ham": 10}, "spam": {"ham": 2}}
    assert "no better than always answering 'ham', which scores 83.3%" in result["warnings"][-1]
    assert [each["line"] for each in result["wrong"]] == [11, 12]
    shown = evaluate(foreign.url, SKEWED).stdout
    assert "2 of the 12 cases are wrong" in shown
    assert ["2", "spam", "2"] in map(str.split, shown.splitlines())


def test_tools_are_classes_and_free_text_is_not(foreign, report):
    def calling(name):
        return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": "{}"}}]}

    rows = [{"messages": [{"role": "user", "content": name}, calling(name)]} for name in "abc"]
    foreign.chats(lambda _, asked: {"a": calling("a"), "b": calling("z")}.get(asked, "No"))
    (tools,) = report(foreign.url, rows + [chat(str(i), f"Answer {i}") for i in range(4)])["model"]["classes"]
    assert tools["confusion"] == {"a": {"a": 1}, "b": {"(other)": 1}, "c": {"(no call)": 1}}


@pytest.mark.parametrize(
    ("right", "words", "code"),
    [
        ({"new": 14, "old": 0}, "new wins on exact (0.875 against 0.000).", 0),
        ({"new": 0, "old": 14}, "old wins on exact (0.875 against 0.000).", 1),
        ({"new": 5, "old": 0}, "Neither model wins", 0),
        ({"new": 9, "old": 8}, "Neither model wins", 0),
    ],
)
def test_the_winner_is_named(foreign, evaluate, tmp_path, right, words, code):
    foreign.chats(lambda model, asked: "yes" if int(asked) < right[model] else "no")
    done = evaluate(
        foreign.url, [chat(str(i), "yes") for i in range(16)], "--baseline", "old", "--html", tmp_path / "p"
    )
    assert done.exit_code == code
    for text in done.stdout, (tmp_path / "p").read_text():
        assert words in text
        assert f"{abs(right['new'] - right['old'])} of the 16 cases got {['better', 'worse'][code]}" in text


def test_a_threshold_needs_no_baseline(foreign, evaluate, failure):
    foreign.chats(lambda *_: "ham")
    met, missed = (evaluate(foreign.url, SKEWED, "--threshold", f"exact={value}") for value in (10 / 12, 0.84))
    assert (met.exit_code, missed.exit_code) == (0, 1)
    assert missed.stdout.endswith("Worse: new misses the threshold of 0.84 on exact.\n")
    for given, message in ("exact=90", "0 to 1"), ("exact=nan", "0 to 1"), ("0.9", "exact=0.9"), ("tool=1", "no case"):
        assert message in failure(foreign.url, SKEWED, "--threshold", given)


def test_a_baseline_on_another_server_never_gets_the_models_key(foreign, report):
    with Foreign() as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        foreign.chats(lambda *_: "spam")
        other.chats(lambda *_: "ham")
        result = report(foreign.url, SKEWED, "--baseline-url", other.url, "--api-key", "secret", code=1)
        other.shutdown()
    assert (foreign.authorization, other.authorization) == ("Bearer secret", None)
    assert (len(result["regressions"]), len(result["improvements"])) == (10, 2)


def test_lines_that_were_trained_on_are_counted(foreign, report, tmp_path):
    foreign.chats(lambda *_: "ham")
    (tmp_path / "train.jsonl").write_bytes(jsonl([chat("2", "spam"), chat("11", "spam"), chat("99", "ham")]))
    result = report(foreign.url, SKEWED, "--trained-on", tmp_path / "train.jsonl")
    assert result["trained_lines"] == [3, 12]
    assert "2 of the test lines" in result["warnings"][-1]


def test_the_win_rate_follows_the_likelier_answer(tiny_server, report):
    options = {"model": tiny_server.model}
    losses = [report(tiny_server.url, [chat("Hi", text)], **options)["measures"]["loss"] for text in ("red", "one two")]
    better, worse = ("red", "one two")[:: 1 if losses[0]["model"]["value"] < losses[1]["model"]["value"] else -1]
    rows = [preference("Hi", better, worse)] * 3 + [preference("Hi", worse, better)]
    result = report(tiny_server.url, rows, **options)
    assert result["measures"]["preference"]["model"]["value"] == 0.75
    assert [each["line"] for each in result["wrong"]] == [4]


def test_long_texts_are_shown_where_they_differ(foreign, evaluate):
    same = "word " * 2000
    foreign.chats(lambda model, _: f"{same}left{same}" if model == "old" else f"{same}right{same}")
    shown = evaluate(foreign.url, [chat("?", f"{same}left{same}")], "--baseline", "old").stdout
    assert (shown.count("word leftword"), shown.count("word rightword")) == (2, 1)
    assert len(shown) < 3000


def test_ordinary_text_is_shown_as_it_is():
    ordinary = "10\u00a0km, 5\u202f%, \u3000, \u0645\u06cc\u200c\u0631\u0648\u0645, \U0001f469\u200d\U0001f4bb"
    assert escape_controls(ordinary) == ordinary
    assert escape_controls("\x1b\x9b\u202e\u2066\u2028\ud800") == r"\x1b\x9b\u202e\u2066\u2028\ud800"
