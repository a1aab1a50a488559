"""Fuzzes the parsers: given any input, each either raises an `LtserveError` or returns a valid result."""

import contextlib
import json
import re
import threading
import zipfile
from datetime import datetime

import numpy as np
import pytest

from ltserve.data import dataset
from ltserve.models.pretrained import from_pretrained
from ltserve.package.adapter import AdapterFiles, Lora, TrainingRecord
from ltserve.package.lora_config import LoraConfig
from ltserve.package.manifest import MANIFEST
from ltserve.package.reader import Package, open_any
from ltserve.package.summary import summary
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import DataSource
from ltserve.text import tools
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.text.reasoning import REASONING_FORMATS
from ltserve.text.reply_parser import ReplyFormat, ReplyParser
from tests.adapters import chat, edit_config, everything, make_trained_adapter, preference
from tests.checkpoints import VARIETIES, make_checkpoint
from tests.compile.test_foreign_adapters import UNSLOTH, layouts, make_modular_adapter
from tests.data.test_dataset import TOOL_USE
from tests.fuzz.mutations import bytes_changed, cases, value_changed
from tests.text.families import MARKERS


@pytest.fixture(scope="module")
def package(tiny_package):
    return Package.open(tiny_package)


@pytest.fixture(scope="module")
def adapter(package):
    config = LoraConfig(["q_proj", "up_proj"], 2, rank_pattern={"up_proj": 1}, layers_to_transform=[0])
    lora = Lora.fresh(config, package.native().projections, 0)
    return AdapterFiles.encode(
        Lora(config, lora.factors, TrainingRecord("tiny", "0" * 64, "1" * 64, None, None, {}, 1))
    )


def test_a_package_with_a_damaged_index_is_refused_or_intact(tiny_package, package, tmp_path):
    data, path, refused = tiny_package.read_bytes(), tmp_path / "damaged.pt2", 0
    index = zipfile.ZipFile(tiny_package).start_dir
    for rng in cases(30):
        path.write_bytes(bytes_changed(rng, data, start=index))
        try:
            shown = summary(open_any(path))
        except LtserveError:
            refused += 1
        else:
            assert shown == summary(package) or "\nruns here     no: " in shown
    assert refused


def test_a_manifest_with_odd_values(tiny_package, tmp_path):
    path, refused = tmp_path / "odd.pt2", 0
    with zipfile.ZipFile(tiny_package) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members[name := f"archive/{MANIFEST}"])
    for rng in cases(30):
        with zipfile.ZipFile(path, "w") as archive:
            for member, data in (members | {name: json.dumps(value_changed(rng, manifest))}).items():
                archive.writestr(member, data)
        try:
            summary(open_any(path))
        except LtserveError:
            refused += 1
    assert refused


def test_damaged_lora_weights_are_never_used(package, adapter):
    projections, header = package.native().projections, 8 + int.from_bytes(adapter.weights[:8], "little")
    whole = adapter.decode(projections)
    for rng in cases(500):
        damaged = bytes_changed(rng, adapter.weights, end=rng.choice([header, None]))
        with contextlib.suppress(LtserveError):
            read = AdapterFiles(adapter.config, damaged).decode(projections)
            # Without the key of our record it is another tool's adapter, which has no checksum.
            for name, pair in whole.factors.items() if b'"ltserve"' in damaged and b'"__metadata__"' in damaged else ():
                assert np.array_equal(pair.a, read.factors[name].a)
                assert np.array_equal(pair.b, read.factors[name].b)


def test_an_adapters_config_with_odd_values(package, adapter):
    projections, accepted = package.native().projections, 0
    for rng in cases(500):
        odd = json.dumps(value_changed(rng, json.loads(adapter.config))).encode()
        with contextlib.suppress(LtserveError):
            read = AdapterFiles(rng.choice([odd, odd, bytes_changed(rng, odd)]), adapter.weights).decode(projections)
            assert len(read.factors) == 2
            assert all(np.isfinite(np.float32(pair.scale)) for pair in read.factors.values())
            accepted += 1
    assert accepted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("trainer", ["unsloth", "transformers 4"])
def test_an_adapter_of_experts_with_an_odd_config_or_header(trainer, tmp_path):
    base, folder = make_checkpoint(tmp_path / "base", "qwen3_moe", **VARIETIES["qwen3_moe"]), tmp_path / "adapter"
    if trainer == "unsloth":
        make_trained_adapter(base, folder, **everything("qwen3_moe"))
        edit_config(folder, **UNSLOTH | layouts("grouped_by_expert", "grouped_by_expert"))
    else:
        make_modular_adapter(base, folder, target_modules=["gate_proj", "up_proj", "down_proj", "gate"])
    projections, files, accepted = from_pretrained(base).peft_projections, AdapterFiles.read(folder), 0
    header = 8 + int.from_bytes(files.weights[:8], "little")
    for rng in cases(100):
        config = json.dumps(value_changed(rng, json.loads(files.config))).encode()
        odd = rng.choice([(config, files.weights), (files.config, bytes_changed(rng, files.weights, end=header))])
        with contextlib.suppress(LtserveError):
            read = AdapterFiles(*odd).decode(projections)
            assert all(np.isfinite(np.float32(pair.scale)) for pair in read.factors.values())
            accepted += 1
    assert accepted


def test_a_training_line_gives_labels_or_is_refused_by_its_number(package, tmp_path):
    labeller = TextModel(package.text_files(), 49152, TemplateChoice(None)).labeller(datetime(2025, 1, 1), 500)
    rows = [chat("Hi", "Hello"), preference("Hi", "Hello", "Go"), {"prompt": "a", "completion": " b"}, TOOL_USE]
    path = tmp_path / "train.jsonl"
    for rng in cases(1000):
        row = rng.choice(rows)
        line = rng.choice([json.dumps(value_changed(rng, row)).encode(), bytes_changed(rng, json.dumps(row).encode())])
        path.write_bytes(b"\n" + line)
        try:
            read = dataset.read(
                DataSource(str(path)),
                "the file",
                labeller,
                rng.choice([None, "grpo"]),
                dataset.DataRules(500),
                threading.Event(),
            )
        except LtserveError as error:
            is_another_format = not line.startswith(b'{"')  # such as a JSON array, whose errors have no line
            assert is_another_format or re.search(r"line \d: |no token to train on", str(error))
            str(error).encode()  # a lone surrogate could not be sent
            continue
        for sequence in read.examples[0]:
            assert all(0 <= token < 49152 for token in sequence.tokens)
            assert all(0 < label < len(sequence.tokens) for label in sequence.label_positions)
            assert sequence.label_positions or read.method == "grpo"


def read_reply(reply_format, pieces):
    reader = ReplyParser(reply_format)
    parts = [*map(reader.add, pieces), reader.finish()]
    calls = [["", ""] for _ in range(reader.calls)]
    for delta in (delta for part in parts for delta in part.calls):
        calls[delta.index][0] += delta.name or ""
        calls[delta.index][1] += delta.arguments
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


@pytest.mark.parametrize("tool_format", tools.TOOL_FORMATS, ids=lambda each: each.name)
def test_random_markers_parse_the_same_however_the_text_is_split(tool_format):
    call = tool_format.write([("f", {"a": '}"\\'})])
    words = [
        *MARKERS,
        tool_format.marker,
        tool_format.opening,
        tool_format.middle,
        call,
        call[:-4],
        *'{}"\\ \n<[é',
    ]
    for rng in cases(300):
        reasoning = rng.choice(REASONING_FORMATS)
        thinking = rng.random() < 0.2
        reply_format = ReplyFormat(
            may_think=rng.random() < 0.5,
            thinking=thinking,
            mid_thought=thinking and rng.random() < 0.5,
            tool_format=tool_format,
            constrained=rng.random() < 0.2,
            reasoning=reasoning,
        )
        marks = [reasoning.opening, reasoning.closing, reasoning.header, *reasoning.markers]
        text = "".join(rng.choices(words + marks, k=rng.randint(1, 10)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 20)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read_reply(reply_format, pieces) == read_reply(reply_format, [text]), text
