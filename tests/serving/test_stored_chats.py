"""Chat completions with `store`, through the official SDK, and their export as training data."""

import json

import openai
import pytest

from tests.adapters import finish, jsonl, start_job
from tests.harness import run, serving, wait_until
from tests.serving import wire

CHATS = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def server(tiny_package, data):
    with serving(tiny_package, "--data-dir", data, "--api-key", "user", "--admin-key", "none") as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server


def ask(server, text, earlier=(), **options):
    options = {"store": True, "temperature": 0, "extra_body": {"guided_choice": ["yes", "no"]}} | options
    messages = [*earlier, {"role": "user", "content": text}]
    return server.openai.chat.completions.create(model=server.model, messages=messages, **options)


def test_a_completion_is_listed_read_relabelled_and_erased(server, data):
    chats, labels = server.openai.chat.completions, {"week": "1", "a.b'\"": "%"}
    whole, unstored = ask(server, "zebra crossing", metadata=labels), ask(server, "two", store=False)
    streamed, *_ = ask(server, "zebra crossing", metadata={"week": "1"}, stream=True)
    assert chats.retrieve(whole.id).choices == chats.retrieve(streamed.id).choices == whole.choices
    assert [each.id for each in chats.list(metadata={"week": "1"}, limit=1)] == [whole.id, streamed.id]
    assert [each.id for each in chats.list(metadata={"week": "1"}, limit=1, order="desc")] == [streamed.id, whole.id]
    assert [each.id for each in chats.list(metadata=labels, model=server.model)] == [whole.id]
    assert not list(chats.list(model="other"))
    (message,) = server.http.get(f"{CHATS}/{whole.id}/messages").json()["data"]  # the SDK's type allows no user's
    assert (message["role"], message["content"]) == ("user", "zebra crossing")
    chats.update(streamed.id, metadata={"week": "2"})
    assert [each.id for each in chats.list(metadata={"week": "2"})] == [streamed.id]
    assert server.http.get(f"/v1/responses/{whole.id}").status_code == 404

    as_user = {"headers": {"authorization": "Bearer user"}}
    assert [server.http.get(path, **as_user).status_code for path in (CHATS, f"{CHATS}/{whole.id}")] == [403, 200]
    assert chats.delete(whole.id).deleted and chats.delete(streamed.id).deleted
    for gone in whole, unstored:
        with pytest.raises(openai.NotFoundError):
            chats.retrieve(gone.id)
    assert not any(b"zebra" in path.read_bytes() for path in data.glob("ltserve.db*"))


def test_a_listing_goes_on_while_its_completions_are_deleted(server):
    chats, made = server.openai.chat.completions, [ask(server, "Hi", metadata={"a": "b"}).id for _ in range(3)]
    assert [chats.delete(each.id).id for each in chats.list(metadata={"a": "b"}, limit=1)] == made


def test_metadata_is_checked_only_if_it_is_stored(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "metadata": {"a": [1]}}
    assert server.http.post(CHATS, json=body).status_code == 200
    assert wire.refusal(server.http.post(CHATS, json=body | {"store": True}))["param"] == "metadata"


def test_deleting_a_batchs_file_erases_the_completions_that_it_stored(server):
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 1,
        "store": True,
        "metadata": {"by": "batch"},
    }
    line, client = {"custom_id": "1", "method": "POST", "url": CHATS, "body": body}, server.openai
    file = client.files.create(file=("batch.jsonl", jsonl([line])), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=CHATS, completion_window="24h")
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
    assert len(list(client.chat.completions.list(metadata={"by": "batch"}))) == 1
    server.http.delete(f"/v1/files/{file.id}?cascade=true").raise_for_status()
    assert not list(client.chat.completions.list(metadata={"by": "batch"}))


def test_an_export_is_a_training_file(server, tmp_path):
    earlier, good = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}], {"good": "a=b"}
    reply = (
        ask(server, "é?", earlier, metadata=good, tools=TOOLS, tool_choice="none", verbosity="low")
        .choices[0]
        .message.content
    )
    ask(server, "Call it", metadata=good, tools=TOOLS, tool_choice="required", extra_body={}, parallel_tool_calls=False)
    ask(server, "Cut", metadata=good, max_tokens=1, extra_body={"ignore_eos": True})
    begun = {"messages": earlier, "continue_final_message": True, "guided_choice": ["!"], "metadata": good}
    server.http.post(CHATS, json=begun | {"store": True}).raise_for_status()
    ask(server, "Another", metadata={"good": "no"})
    out = tmp_path / "week.jsonl"
    done = run("lt-admin", "export", server.url, "-o", out, "--metadata", "good=a=b", "--admin-key", "none")
    assert done.stdout == f"Wrote 2 chats to {out}, and left out 2 that cannot be trained on\n", done.stderr
    chat, call = map(json.loads, out.read_text().splitlines())
    turns = [(each["content"], each.get("weight")) for each in chat["messages"]]
    assert "tools" not in chat
    assert chat["chat_template_kwargs"] == {"verbosity": "low"}
    assert turns == [("Hi", None), ("Hello", 0), ("é?", None), (reply, None)]
    assert (call["tools"], call["messages"][-1]["tool_calls"][0]["function"]["name"]) == (TOOLS, "f")
    tuned = finish(server, start_job(server, out, n_epochs=1)).fine_tuned_model

    (test := tmp_path / "test.jsonl").write_bytes(jsonl([{"messages": earlier}, chat]))
    done = run("lt-eval", server.url, "--data", test, "--model", tuned, "--api-key", "none", "--json")
    assert json.loads(done.stdout)["trained_lines"] == [2]
