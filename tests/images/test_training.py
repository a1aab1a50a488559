"""Chats with images in each shape that datasets have, and their gradients against PEFT's."""

import json
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest
import torch

from ltserve.compile.tower import TowerBuild
from ltserve.data import reader
from ltserve.finetuning import packing
from ltserve.images.files import to_data_url
from ltserve.images.processors import processor_for
from ltserve.models.checkpoint import store_of
from ltserve.models.vision.text_model import accept_images
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import with_embeddings
from ltserve.spec.options import BuildSpec
from ltserve.spec.target import CPU
from ltserve.spec.training import DataSource, ForwardBackward, OptimizerStep
from ltserve.text.model import TemplateChoice, TextModel
from tests.adapters import make_adapter, tensors, with_adapter
from tests.checkpoints import eager_model
from tests.images.checkpoints import (
    asking,
    make_vision_checkpoint,
    picture,
    saved,
    their_inputs,
    their_logprobs,
    their_processor,
)
from tests.images.test_families import EagerTower
from tests.training.test_trainer import Setup

FILE = saved(picture(30, 41))
URL, ANSWER = to_data_url(FILE), {"role": "assistant", "content": "A cat."}
PLACED = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
OPENAI = {"messages": [*asking(picture(30, 41), "What?"), ANSWER]}


def read(path, *records, reads_images=True, **options):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    lines = []
    reader.scan(
        DataSource(str(path), **options),
        "the file",
        lambda line: lines.append(line.parsed),
        reads_images=lambda: reads_images,
    )
    return lines


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("trl.jsonl", {"messages": [PLACED, ANSWER], "images": ["cat.png"]}),
        ("trl.jsonl", {"messages": [{"role": "user", "content": "What?"}, ANSWER], "image": URL}),
        ("trl.jsonl", {"prompt": [PLACED], "completion": [ANSWER], "images": [URL]}),
        ("trl.parquet", {"prompt": "What?", "completion": "A cat.", "image": {"bytes": FILE, "path": "gone.png"}}),
        (
            "trl.parquet",
            {
                "messages": [PLACED, ANSWER | {"content": [{"type": "text", "text": "A cat."}]}],
                "images": [{"bytes": FILE, "path": None}],
            },
        ),
        (
            "llava.jsonl",
            {
                "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}],
                "image": "cat.png",
            },
        ),
    ],
)
def test_other_shapes_read_as_openais(tmp_path, name, record):
    (tmp_path / "cat.png").write_bytes(FILE)
    (line,), (expected,) = read(tmp_path / name, record, may_name_files=True), read(tmp_path / "openai.jsonl", OPENAI)
    assert [turn.for_template() for turn in line.messages] == [turn.for_template() for turn in expected.messages]
    assert line.messages[0].image_urls == expected.messages[0].image_urls != []


@pytest.mark.parametrize(
    ("images", "words"),
    [(["cat.png"], "not in the data itself"), ([URL, URL], "places for 1 images"), ([], "`images` has 0")],
)
def test_an_upload_names_no_file_and_loses_no_image(tmp_path, images, words):
    (tmp_path / "cat.png").write_bytes(FILE)
    with pytest.raises(LtserveError, match=words):
        read(tmp_path / "data.jsonl", {"messages": [PLACED, ANSWER], "images": images})


def test_a_path_gives_only_an_image(tmp_path):
    (tmp_path / "notes.png").write_text("Not for a server")
    with pytest.raises(LtserveError, match=r"notes.png: .* not a PNG"):
        read(tmp_path / "data.jsonl", {"messages": [PLACED, ANSWER], "image": "notes.png"}, may_name_files=True)


@pytest.mark.parametrize("empty", [None, "", []])
def test_a_row_without_an_image_is_a_chat_like_the_others(tmp_path, empty):
    (line,) = read(tmp_path / "data.jsonl", {"prompt": "a", "completion": "b", "image": empty})
    assert [turn.content for turn in line.messages] == ["a", "b"]


def test_a_column_that_is_only_named_image_changes_nothing(tmp_path):
    path, record = tmp_path / "data.jsonl", {"prompt": "a", "completion": "b"}
    assert read(path, record | {"image": "A cat on a mat"}) == read(path, record)


def test_a_text_model_leaves_the_column_unused(tmp_path):
    path, record = tmp_path / "data.jsonl", {"prompt": "a", "completion": "b"}
    assert read(path, record | {"image": "https://example.com/a.jpg"}, reads_images=False) == read(path, record)


class VisionSetup(Setup):
    def __init__(self, folder, name):
        self.folder, self.count, self.base = folder, 0, make_vision_checkpoint(folder / "base", name)
        self.start = make_adapter(
            self.base, folder / "start", target_modules=r".*(text|language)_model.*\.(q|v|up)_proj"
        )
        self.model = eager_model(self.base)
        build = TowerBuild.of(self.model, BuildSpec(str(self.base)), CPU)
        accept_images(self.model, build.shape)
        self.tower, self.files = EagerTower(build), store_of(self.model.checkpoint).files


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_gradients_are_those_of_peft(kernels, tmp_path, name):
    setup = VisionSetup(tmp_path, name)
    # Two chats share an image, and the third has the same tokens as the first.
    questions = [asking("See", picture(60, 45, seed), text) for seed, text in [(0, "What?"), (0, "Who?"), (1, "What?")]]
    labeller = TextModel(setup.files, 512, TemplateChoice()).labeller(datetime.now(), 2048)
    lines = read(tmp_path / "data.jsonl", *({"messages": [*question, ANSWER]} for question in questions))
    examples, model = [labeller.label(line) for line in lines], with_adapter(setup.base, setup.start, is_trainable=True)

    tiles = {
        image.file.digest: processor_for(setup.files).tiles(image.file) for (each,) in examples for image in each.images
    }
    embeddings = {digest: b"".join(map(setup.tower.embeddings, each)) for digest, each in tiles.items()}
    trainer, loss = setup.trainer(), 0
    before = tensors(setup.saved(trainer))
    for rows in packing.microbatches(examples, 2048):
        for row in rows:
            own = row.shared, len(row.tokens) - 1
            row.images[:] = [with_embeddings(image, embeddings[image.digest], *own) for image in row.images]
        loss += trainer.execute(ForwardBackward([rows], 1)).loss
    trainer.execute(OptimizerStep(1, 1))
    after = tensors(setup.saved(trainer))

    expected = 0
    for question, (sequence,) in zip(questions, examples, strict=True):
        answer = [sequence.tokens[i] for i in sequence.label_positions]
        expected -= their_logprobs.__wrapped__(model, their_inputs(their_processor(setup.base), question), answer).sum()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-3)
    trained = {
        key.replace(".default", ""): value.grad for key, value in model.named_parameters() if value.requires_grad
    }
    assert trained.keys() == before.keys()
    for key, gradient in trained.items():
        assert torch.dist(before[key] - after[key], gradient) < 0.02 * gradient.norm(), key
