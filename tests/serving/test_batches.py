"""Batches, through the official SDK."""

import json
import sqlite3
from contextlib import closing

import openai
import pytest

from tests.harness import serving, wait_until
from tests.serving.wire import CHAT, COMPLETIONS, HI, post


def line(name, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body})


def submit(server, lines, endpoint=COMPLETIONS):
    file = server.openai.files.create(file=("in.jsonl", "\r\n".join(lines).encode("utf-8-sig")), purpose="batch")
    return server.openai.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def wait_for_batch(server, batch, ready):
    return wait_until(lambda: ready(now := server.openai.batches.retrieve(batch.id)) and now, 120)


def ended(server, batch):
    """Wait for the batch to end, and return it with the rows of its output file and its error file."""
    batch = wait_for_batch(server, batch, lambda now: now.status in ("completed", "failed", "cancelled", "expired"))
    texts = (server.openai.files.content(id).text if id else "" for id in (batch.output_file_id, batch.error_file_id))
    return batch, *([json.loads(row) for row in text.split("\n")[:-1]] for text in texts)


def test_each_line_gets_the_same_answer_or_error_as_an_online_request(tiny_server):
    good = {"messages": HI, "seed": 1, "guided_regex": "[a-z]{20}"}
    lines = [line("a", CHAT, **good), "", line("b", CHAT, messages=[]), line("c", CHAT, **good, stream=True)]
    batch, (answer,), errors = ended(
        tiny_server, submit(tiny_server, [*lines, line("d", CHAT, **good, model="x")], CHAT)
    )
    assert (batch.status, batch.request_counts.model_dump()) == ("completed", {"total": 4, "completed": 1, "failed": 3})
    assert answer["response"]["body"]["choices"] == post(tiny_server, CHAT, **good)["choices"]
    found = [
        (row["custom_id"], row["response"]["status_code"], row["response"]["body"]["error"]["param"]) for row in errors
    ]
    assert found == [("b", 400, "messages"), ("c", 400, "stream"), ("d", 404, "model")]
    assert batch.id in [each.id for each in tiny_server.openai.batches.list(limit=1)]
    responses = submit(tiny_server, [line(0, "/v1/responses", input="Hi", max_output_tokens=1)], "/v1/responses")
    assert ended(tiny_server, responses)[1][0]["response"]["body"]["object"] == "response"


def test_an_invalid_file_fails_with_its_line_numbers(tiny_server):
    lines = [line(1), "{", line(1), "", line(2, CHAT), '{"custom_id": "3"}', "[" * 100_000]
    batch, *files = ended(tiny_server, submit(tiny_server, lines))
    assert (batch.status, files) == ("failed", [[], []])
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (2, "invalid_json_line"),
        (3, "duplicate_custom_id"),
        (5, "mismatched_endpoint"),
        *((number, "invalid_json_line") for number in (6, 7)),
    ]
    assert ended(tiny_server, submit(tiny_server, [""]))[0].errors.data[0].code == "empty_file"


def test_cancelling_keeps_what_was_answered(tiny_server):
    lines = [line(i, prompt="Hi", max_tokens=2000 if i else 1, ignore_eos=True) for i in range(200)]
    batch = wait_for_batch(tiny_server, submit(tiny_server, lines), lambda now: now.request_counts.completed)
    with pytest.raises(openai.BadRequestError, match="still needs this file"):
        tiny_server.openai.files.delete(batch.input_file_id)
    tiny_server.openai.batches.cancel(batch.id)
    batch, answers, errors = ended(tiny_server, batch)
    assert (batch.status, answers[0]["custom_id"]) == ("cancelled", "0")
    assert sorted(int(row["custom_id"]) for row in answers + errors) == list(range(200))
    assert {row["error"]["code"] for row in errors} == {"batch_cancelled"}
    assert tiny_server.metric("num_requests_running") == 0


@pytest.mark.slow
def test_a_thousand_lines_are_each_answered_once_through_kills(tiny_package, tmp_path):
    lines = [line(i, prompt=[i + 20], max_tokens=8, ignore_eos=True, return_token_ids=True) for i in range(1000)]
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        stored = server.openai.responses.create(model=server.model, input="Hi", max_output_tokens=1)
        batch = wait_for_batch(server, submit(server, lines), lambda now: now.request_counts.completed > 100)
        late = submit(server, [line(i, prompt="Hi", max_tokens=2000, ignore_eos=True) for i in range(99)])
    with closing(sqlite3.connect(tmp_path / "ltserve.db")) as database, database:
        before = [
            json.loads(row) for (row,) in database.execute("SELECT json FROM answers WHERE batch = ?", [batch.id])
        ]
        database.execute(
            "UPDATE batches SET json = CAST(json_set(CAST(json AS TEXT), '$.created_at', 1) AS BLOB) WHERE id = ?",
            [late.id],
        )
    assert 100 < len(before) < 1000
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        batch, answers, errors = ended(server, batch)
        assert (batch.status, errors) == ("completed", [])
        assert [(row["custom_id"], row["response"]["body"]["choices"][0]["prompt_token_ids"]) for row in answers] == [
            (str(i), [i + 20]) for i in range(1000)
        ]
        assert all(row in answers for row in before)
        assert server.metric("request_success_total") == 1000 - len(before)
        late, _, errors = ended(server, late)
        assert (late.status, errors[-1]["error"]["code"]) == ("expired", "batch_expired")
        assert server.openai.responses.retrieve(stored.id) == stored
