"""Each shape of record gives the examples of its equivalent in OpenAI's form."""

import io
import json

import datasets
import pyarrow.json
import pytest

from ltserve.data.shapes import parse_columns
from ltserve.spec.errors import LtserveError
from tests.adapters import chat, jsonl, preference
from tests.data.forms import turn, write
from tests.data.test_dataset import CHATML, trained

TEMPLATE = "{{ tools | tojson }}" + CHATML.replace(
    "BODY", "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)


def function(name, **types):
    properties = {key: {"type": each} for key, each in types.items()}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


CALLS = [
    (function("weather", city="string"), {"city": "Oslo"}),
    (function("play", genre="string", volume="number"), {"genre": "jazz", "volume": 3}),
    (function("play", genre="string", volume="number"), {"volume": 0.5}),
]


def current(declared, arguments, spell=json.dumps):
    call = {"id": "1", "type": "function", "function": {"name": declared["name"], "arguments": spell(arguments)}}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    messages = [turn("user", "Go"), {"role": "assistant", "tool_calls": [call]}, result, turn("assistant", "Done")]
    return {"messages": messages, "tools": [{"type": "function", "function": declared}]}


def older(declared, arguments):
    call = turn("assistant", None) | {"function_call": {"name": declared["name"], "arguments": json.dumps(arguments)}}
    result = turn("function", "ok") | {"name": declared["name"]}
    return {"messages": [turn("user", "Go"), call, result, turn("assistant", "Done")], "functions": [declared]}


def sharegpt(declared, arguments):
    call = json.dumps({"name": declared["name"], "arguments": arguments})
    turns = ("human", "Go"), ("function_call", call), ("observation", "ok"), ("gpt", "Done")
    return {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([declared])}


def tools_as_text(declared, arguments):
    return (row := current(declared, arguments)) | {"tools": json.dumps(row["tools"])}


def arguments_as_objects(declared, arguments):
    return current(declared, arguments, dict)


@pytest.mark.parametrize("shape", [current, older, sharegpt, tools_as_text, arguments_as_objects])
def test_tool_calls_in_every_shape_and_after_arrow(read, smol, tmp_path, shape):
    expected = list(read(smol, [current(*call) for call in CALLS], TEMPLATE).examples)
    assert '{"city": "Oslo"}' in trained(smol, expected[0])[0]
    rows = [shape(*call) for call in CALLS]
    filled = pyarrow.json.read_json(io.BytesIO(jsonl(rows))).to_pylist()
    for data in rows, filled, write(tmp_path / "columns.parquet", filled), write(tmp_path / "commas.csv", rows):
        assert list(read(smol, data, TEMPLATE).examples) == expected


def test_a_null_argument_that_was_meant_is_trained(read, smol, tmp_path):
    declared = function("play", genre=["string", "null"])
    assert (
        '"genre": null'
        in trained(smol, read(smol, [current(declared, {"genre": None}, dict)], TEMPLATE).examples[0])[0]
    )
    declared = function("play", genre="string")
    declared["parameters"]["required"] = ["genre"]
    path = write(tmp_path / "columns.parquet", [current(declared, {"genre": None}, dict)])
    assert '"genre": null' in trained(smol, read(smol, path, TEMPLATE).examples[0])[0]


ASK, GOOD, BAD = turn("user", "Hi"), turn("assistant", "Hello"), turn("assistant", "Go")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Hi", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "score": 3},
        {"prompt": [ASK], "chosen": "Hello", "rejected": "Go"},
        {"instruction": "Hi", "chosen": "Hello", "rejected": "Go"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Hello"},
            "rejected": {"from": "gpt", "value": "Go"},
        },
    ],
)
def test_preferences_as_messages(read, smol, row):
    found = read(smol, [row])
    assert found.method == "dpo"
    assert list(found.examples) == list(read(smol, [preference("Hi", "Hello", "Go")]).examples)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    ],
)
def test_preferences_as_strings_have_no_template(read, smol, row):
    found = read(smol, [row])
    assert trained(smol, found.examples[0]) == [" blue.<|im_end|>", " black.<|im_end|>"]
    assert smol.theirs.decode(found.examples[0][0].tokens) == "The sky is blue.<|im_end|>"
    assert "without the chat template" in str(found.file)


def test_a_table_is_templated_only_if_its_columns_are_named(read, smol, tmp_path):
    path = write(tmp_path / "commas.csv", rows := [{"prompt": "Hi", "completion": " there"}])
    assert list(read(smol, path).examples) == list(read(smol, rows).examples)
    named = read(smol, path, columns=parse_columns("prompt=prompt,completion=completion"))
    assert list(named.examples) == list(read(smol, [chat("Hi", "there")]).examples)
    assert str(named.file) == "a table that holds your columns, with the chat template"


def test_named_preferences_win_over_a_completion_column(read, smol):
    rows = [{"prompt": "Hi", "completion": "Other", "a": "Hello", "b": "Go"}]
    assert read(smol, rows, columns=parse_columns("chosen=a,rejected=b")).method == "dpo"


def test_a_comma_in_a_quoted_header_does_not_strip_indentation(read, smol, tmp_path):
    (path := tmp_path / "code.csv").write_text('"Task, in full",Code\nEnd it,    return x\n')
    named = read(smol, path, columns={"prompt": "Task, in full", "completion": "Code"})
    assert list(named.examples) == list(read(smol, [chat("End it", "    return x")]).examples)


@pytest.mark.parametrize(("method", "images", "warned"), [("grpo", ["a.png"], True), (None, [], False)])
def test_an_unused_column_of_images_gives_a_warning_unless_it_is_empty(read, smol, method, images, warned):
    data = read(smol, [chat("Hi", "Hello") | {"images": images}], method=method)
    assert ("'images'" in "".join(data.warnings())) == warned


def test_alpacas_input_and_history(read, smol):
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]]}
    expected = {"messages": [ASK, GOOD, *chat("Add.\n\n1 2", "3")["messages"]]}
    assert list(read(smol, [row]).examples) == list(read(smol, [expected]).examples)


def test_only_the_completion_is_trained_in_trls_chats(read, smol):
    (example,) = read(smol, [{"prompt": [ASK, GOOD, ASK], "completion": [BAD]}]).examples
    assert trained(smol, example) == ["Go<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "marks its completion as a bad one"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "--columns prompt=NAME"),
        ({"chosen": [ASK, GOOD], "rejected": [turn("user", "Yo"), BAD]}, "differ only in their last message"),
        ({"instruction": "a", "output": None, "text": "a"}, "`output` must be text, and it is missing"),
        ({"instruction": " ", "output": "b"}, "`instruction` is empty"),
        (chat("a", "b") | {"tools": "[{"}, "`tools` is text that is not valid JSON"),
        ({"messages": [ASK, GOOD | {"wieght": 0}]}, "unknown field `wieght`"),
        ({"messages": [ASK, GOOD | {"loss_mask": 0}]}, "unknown field `loss_mask`"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "'narrator'"),
    ],
)
def test_a_record_that_would_teach_something_else_is_refused(read, smol, row, message):
    with pytest.raises(LtserveError, match=f"line 1: .*{message}"):
        read(smol, [row])


def test_a_remark_on_a_message_is_ignored_with_a_warning(read, smol):
    found = read(smol, [{"messages": [ASK | {"timestamp": 5}, GOOD], "id": 1}])
    assert list(found.examples) == list(read(smol, [chat("Hi", "Hello")]).examples)
    assert list(found.warnings()) == ["these keys were ignored: 'id', 'timestamp'"]


SYSTEM = turn("system", "Be brief.")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, ASK], "completion": [ASK, GOOD]},
        {"prompt": "Hi", "completion": [SYSTEM, ASK, GOOD]},
        {"conversations": {"from": ["system", "human", "gpt"], "value": ["Be brief.", "Hi", "Hello"]}},
        {"messages": [SYSTEM | {"weight": None}, ASK | {"weight": 0.0}, GOOD | {"weight": 1.0}]},
        {"prompt": [SYSTEM, ASK], "completion": [GOOD], "conversation": "c-17"},
    ],
)
def test_each_turn_is_trained_once_however_it_is_stored(read, smol, row):
    assert list(read(smol, [row]).examples) == list(read(smol, [{"messages": [SYSTEM, ASK, GOOD]}]).examples)


@pytest.mark.parametrize(("prompt", "earlier"), [("Hi", [SYSTEM]), ([SYSTEM, ASK], [ASK])])
def test_a_preferences_prompt_is_neither_lost_nor_doubled(read, smol, prompt, earlier):
    found = read(smol, [{"prompt": prompt, "chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]}])
    expected = read(smol, [{"prompt": [SYSTEM, ASK], "chosen": [GOOD], "rejected": [BAD]}])
    assert list(found.examples) == list(expected.examples)


def test_messages_as_datasets_writes_them_to_csv(read, smol, tmp_path):
    rows = [{"prompt": [SYSTEM, ASK], "completion": [GOOD]}]
    datasets.Dataset.from_list(rows).to_csv(path := tmp_path / "data.csv")
    assert list(read(smol, path).examples) == list(read(smol, rows).examples)
    path.write_text(path.read_text().replace("'}]", "'}", 1))
    with pytest.raises(LtserveError, match="`prompt` is text that is not valid JSON"):
        read(smol, path)


def test_messages_stored_as_json_text_keep_their_nulls_and_floats(read, smol, tmp_path):
    row = current(function("play", genre="string"), {"genre": None, "volume": 2.0}, dict)
    path = write(tmp_path / "columns.parquet", [{key: [*map(json.dumps, each)] for key, each in row.items()}])
    assert '{"genre": null, "volume": 2.0}' in trained(smol, read(smol, path, TEMPLATE).examples[0])[0]


def test_the_columns_option():
    assert parse_columns("Prompt=Name, first, completion = B") == {"prompt": "Name, first", "completion": "B"}
    for wrong in "", "A,B", "question=A", "prompt=A,prompt=B", "prompt=":
        with pytest.raises(LtserveError, match="write it like prompt=Question"):
            parse_columns(wrong)
