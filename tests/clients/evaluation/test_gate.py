"""The verdict, the exit codes and the reports."""

import itertools
import json
import signal
import socket
import subprocess
import threading

import pytest

from tests.adapters import chat, jsonl
from tests.harness import BIN, heed_ctrl_c, run, wait_until

ROWS = [chat(str(i), "yes") for i in range(50)]
CHAT = "/v1/chat/completions"
YES = {"choices": [{"message": {"content": "yes"}}]}


def missing(**counts):
    return lambda model, question: "no" if int(question) < counts[model] else "yes"


@pytest.mark.parametrize(
    ("misses", "options", "code"),
    [(0, [], 0), (4, [], 0), (5, [], 1), (5, ["--margin", 0.04], 0), (4, ["--margin", 0], 1)],
)
def test_only_a_decline_beyond_the_margin_is_worse(foreign, report, misses, options, code):
    foreign.chats(missing(new=misses, old=3))
    result = report(foreign.url, ROWS, "--baseline", "old", *options, code=code)
    assert (result["format"], result["verdict"]) == (1, ["passed", "worse"][code])
    difference = result["measures"]["exact"]["difference"]
    assert difference["value"] == pytest.approx((3 - misses) / 50)
    assert 0 in difference["interval"]  # paired: the models differ in one direction only
    assert [each["line"] for each in result["regressions"]] == list(range(4, misses + 1))


def test_the_command_reports_and_keeps_text_as_text(foreign, tmp_path):
    hostile = "<script>alert(1)</script>[/red]:smile:\x1b[2J\u202eé"
    foreign.chats(lambda model, _: "yes" if model == "old" else hostile)
    (tmp_path / "data.jsonl").write_bytes(jsonl([chat(hostile, "yes")] * 7))
    options = "--data", tmp_path / "data.jsonl", "--model", "[b]<i>", "--baseline", "old"
    done = run("lt-eval", foreign.url, *options, "--html", tmp_path / "page.html")
    assert done.returncode == 1, done.stderr
    assert done.stdout.endswith("Worse: [b]<i> is behind old by more than the margin of 0.02 on exact.\n")
    assert done.stdout.count(r"<script>alert(1)</script>[/red]:smile:\x1b[2J\u202e") == 2 * 5
    assert "-1.000 [-1.000, -1.000]" in done.stdout
    page = (tmp_path / "page.html").read_text()
    assert page.count(r"&lt;script&gt;alert(1)&lt;/script&gt;[/red]:smile:\x1b[2J\u202e") == 2 * 7
    assert not [mark for mark in ("<script", "<i>", "\x1b", "http") if mark in page.replace("http-equiv", "")]
    done = run("lt-eval", foreign.url, *options, "--json", env={"PYTHONIOENCODING": "ascii"})
    assert json.loads(done.stdout)["regressions"][0]["model"]["reply"] == hostile


def test_a_scorer_decides_the_verdict_and_sees_each_turns_line(foreign, report, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def brevity(line, reply):\n"
        "    print('noise')\n"
        "    return line['bonus'] + len(line['messages'].pop()['content']) - len(reply['content'])\n"
    )
    foreign.chats(lambda model, _: {"new": "abcd ", "old": "abcd"}[model])
    rows = [{"messages": chat("?", "ab")["messages"] + chat("?", "abcd")["messages"], "bonus": 10}]
    options = "--baseline", "old", "--scorer", f"{tmp_path}/mine.py:brevity"
    scorer = report(foreign.url, rows, *options, code=1)["measures"]["scorer"]
    assert (scorer["model"]["value"], scorer["baseline"]["value"]) == (8, 9)
    assert report(foreign.url, rows, *options, "--metric", "exact")["verdict"] == "passed"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "line 1, model new: the scorer raised ZeroDivisionError"),
        ("raise SystemExit(0)", "line 1, model new: the scorer raised SystemExit"),
        ("return float('nan')", "returned nan"),
        ("return '1'", "returned '1'"),
        ("while True: pass", "the scorer did not end within 1 s"),
        ("return (", "mine.py raised SyntaxError"),
        ("pass\ndel score", "no function 'score'"),
    ],
)
def test_a_broken_scorer_is_found_at_once(foreign, failure, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def score(line, reply):\n    {body}\n")
    foreign.chats(lambda *_: "yes")
    assert message in failure(foreign.url, ROWS, "--scorer", tmp_path / "mine.py", "--timeout", 1)
    assert len(foreign.asked(CHAT)) <= 1


def test_a_busy_server_is_retried_and_a_change_of_version_is_reported(foreign, report):
    replies = iter([(429, {}), None, (503, {}), *(YES | {"system_fingerprint": name} for name in "aab")])
    foreign.routes[CHAT] = lambda _: next(replies)
    result = report(foreign.url, ROWS[:3], "--concurrency", 1)
    assert result["measures"]["exact"]["model"]["value"] == 1
    assert result["model"]["fingerprints"] == {"a": 2, "b": 1}
    assert "new answered in 2 versions" in result["warnings"][-1]


@pytest.mark.parametrize(
    ("reply", "message", "tries"),
    [
        ((503, b"busy"), "HTTP 503 from /v1/chat/completions: busy", 5),
        (None, "the request to 127.0.0.1", 5),
        ((500, {"error": {"message": "\x1b[2J"}}), r"HTTP 500 from /v1/chat/completions: \x1b[2J", 1),
        (b"<html>", "malformed", 1),
        ({"choices": []}, "malformed", 1),
        ({"choices": [{}]}, "malformed", 1),
        ({"choices": [{"message": {"content": 3}}]}, "malformed", 1),
        ({"choices": [{"message": {}, "finish_reason": "abort"}]}, "gave up", 1),
    ],
)
def test_one_failed_request_means_no_verdict(foreign, failure, reply, message, tries):
    def fails(body):
        return (body["model"], body["messages"][0]["content"]) == ("old", "2")

    foreign.routes[CHAT] = lambda body: reply if fails(body) else YES
    error = failure(foreign.url, ROWS[:4], "--baseline", "old")
    assert "error: line 3, model old: " in error
    assert message in error
    assert sum(map(fails, foreign.asked(CHAT))) == tries


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (jsonl(ROWS[:1]) + b"\n{oops\n", [], "line 3: "),
        (b"\n", [], "no answer to score"),
        ([{"messages": ROWS[0]["messages"][:1]}], [], "line 1: it has no assistant message"),
        ([{"messages": ROWS[0]["messages"][1:]}], [], "line 1: its first answer has no message before it"),
        ([chat("?", None)], [], "line 1: an assistant message needs"),
        (ROWS[:1], ["--baseline", ""], "cannot be empty"),
        (ROWS[:1], ["--margin", "inf"], "finite"),
        (ROWS[:1], ["--metric", "exact"], "without --baseline"),
        (ROWS[:1], ["--baseline", "old", "--metric", "tool"], "applies to no case"),
        (ROWS[:1], ["--scorer", "absent.py"], "must exist"),
        (ROWS[:1], ["--html", "absent/page.html"], "folder that exists"),
        (ROWS[:1], ["--html", "x" * 250], "too long"),  # the temporary file's name is too long
        (ROWS[:1], ["--api-key", "secret\n"], "cannot be sent"),
    ],
)
def test_bad_input_is_never_a_verdict(foreign, failure, monkeypatch, tmp_path, rows, options, message):
    monkeypatch.chdir(tmp_path)
    foreign.chats(lambda *_: "yes")
    assert message in failure(foreign.url, rows, *options)


def test_an_absent_server_or_model_is_never_a_verdict(tiny_server, failure):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "/tokenize failed" in failure(f"http://127.0.0.1:{closed.getsockname()[1]}", ROWS)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "within 0.1 s" in failure(f"http://127.0.0.1:{silent.getsockname()[1]}", ROWS, "--timeout", 0.1)
    assert "not a server's URL" in failure(tiny_server.url.removeprefix("http://"), ROWS)
    assert "model absent: HTTP 404 from /v1/chat/completions" in failure(tiny_server.url, ROWS, model="absent")


def test_an_internal_error_is_never_a_verdict(foreign, failure, monkeypatch):
    foreign.chats(lambda *_: "yes")
    monkeypatch.setattr("ltserve.clients.evaluation.measures.rates", lambda *_: 1 / 0)
    assert "unexpected ZeroDivisionError" in failure(foreign.url, ROWS)


def test_an_interrupt_is_never_a_verdict(foreign, tmp_path):
    count, release = itertools.count(), threading.Event()
    foreign.routes[CHAT] = lambda _: YES if next(count) < 3 else release.wait(30) and None
    (tmp_path / "data.jsonl").write_bytes(jsonl(ROWS))
    argv = [BIN / "lt-eval", foreign.url, "--data", tmp_path / "data.jsonl", "--model", "new"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        wait_until(lambda: len(foreign.asked(CHAT)) > 3)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=20)[1]
    release.set()
    assert (process.returncode, errors.strip()) == (130, "")
