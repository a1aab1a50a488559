"""Each family's tiny model on images of odd sizes, run eagerly on the kernels, against transformers in float32."""

import functools
import json
import shutil
from types import SimpleNamespace

import msgspec
import numpy as np
import peft
import pytest
import safetensors.torch
import torch

from ltserve.compile import tensors
from ltserve.compile.tower import TowerBuild
from ltserve.images import files
from ltserve.images.processors import processor_for
from ltserve.layers.images import ImageInputs
from ltserve.layers.slots import LoraSlots
from ltserve.layers.weight import weights_of
from ltserve.models.checkpoint import store_of
from ltserve.models.vision.text_model import accept_images
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import EncodeTile, ImageTokens, with_embeddings
from ltserve.spec.options import BuildSpec
from ltserve.spec.target import CPU
from ltserve.text.messages import Message
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.worker.pages import Pages
from ltserve.worker.tower import TowerRunner
from ltserve.worker.weights import prepare
from tests.checkpoints import eager_model, oracle, with_rounded_cache
from tests.images.checkpoints import (
    FAMILIES,
    asking,
    make_vision_checkpoint,
    picture,
    saved,
    their_inputs,
    their_logprobs,
    their_processor,
)

CHAT = asking("Compare", picture(97, 53), picture(11, 30, 1), "with", picture(150, 211, 2), "in a word.")
ANSWER = list(range(60, 300, 6))
BLOCKS = 40


@pytest.fixture(scope="module")
def checkpoint(kernels, tmp_path_factory):
    return functools.cache(lambda name: make_vision_checkpoint(tmp_path_factory.mktemp(name), name))


class EagerTower(TowerRunner):
    def __init__(self, build):
        for weight in weights_of(build.tower.parts.requires_grad_(False)):
            weight.data = prepare(weight.spec, [tensors.read(build.store, weight.spec, p) for p in weight.spec.parts])
        super().__init__(None, build.tower)

    def graph(self, module):
        return SimpleNamespace(run=lambda inputs: module(*inputs))

    def embeddings(self, tile):
        result = self.run(EncodeTile(tile))
        while result.embeddings is None:
            result = self.run(EncodeTile())
        return result.embeddings


def prompt_of(folder, messages):
    text = TextModel(store_of(eager_model(folder).checkpoint).files, 512, TemplateChoice())
    messages = msgspec.convert(messages, list[Message])
    images = files.checked([(files.from_data_url(each.url), False) for turn in messages for each in turn.image_urls])
    prompt = text.template().render(messages, add_generation_prompt=True)
    return text.images.encode(prompt, images, functools.partial(text.tokenizer.encode, add_special_tokens=False))


def logprobs(folder, cuts=(), **options):
    """Of the ANSWER to the CHAT. The tokens are computed in chunks that end at the `cuts`."""
    model, (prompt, images) = eager_model(folder), prompt_of(folder, CHAT)
    build = TowerBuild.of(model, BuildSpec(str(folder), **options), CPU)
    accept_images(model, build.shape)
    tower, processor = EagerTower(build), processor_for(store_of(model.checkpoint).files)
    encoded = [
        (ImageTokens(b"", each.spans), b"".join(map(tower.embeddings, processor.tiles(each.file)))) for each in images
    ]
    ids, blocks, hidden = torch.tensor(prompt + ANSWER).int(), len(model.windows) * BLOCKS, []
    pages = Pages(model.cache_layout, blocks + model.slot_blocks).tensors
    for start, end in zip([0, *cuts], [*cuts, len(ids)], strict=True):
        rows, run = ids[start:end] * 0, [with_embeddings(*each, start, end) for each in encoded]
        tables = [*torch.arange(blocks).int().view(-1, 1, BLOCKS)]
        tables += ImageInputs.of([(run, start, end - start)], build.shape.embedding_width)
        if model.slot_blocks:
            tables += [blocks + torch.arange(model.slot_blocks).int()[None], torch.cat([rows[1:] - 1, rows[:1]])]
        no_adapters = LoraSlots(model.projections, torch.empty(1, 1)).choose(rows - 1)
        hidden.append(model(ids[start:end], torch.arange(start, end).int(), rows, tables, *no_adapters, *pages))
    logits = model.head(torch.cat(hidden)[len(prompt) - 1 : -1])
    return logits.log_softmax(1).gather(1, torch.tensor(ANSWER)[:, None])[:, 0]


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_logprobs_are_those_of_transformers(checkpoint, name):
    inputs, model = their_inputs(their_processor(folder := checkpoint(name)), CHAT), oracle(folder)
    assert prompt_of(folder, CHAT)[0] == inputs["input_ids"][0].tolist()
    theirs = their_logprobs(with_rounded_cache(model) if "moe" in name else model, inputs, ANSWER)
    gap = (logprobs(folder) - theirs).abs().mean()
    blind = (their_logprobs(model, inputs | {"pixel_values": -inputs["pixel_values"]}, ANSWER) - theirs).abs().mean()
    print(f"{name}: a mean gap of {gap:.5f}, and {blind:.5f} with other pixels")
    assert gap < 0.005 < blind / 10


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "mistral3"])
def test_a_chunk_may_end_inside_a_causal_image(checkpoint, name):
    assert torch.equal(logprobs(checkpoint(name), [20, 21, 47, 100, 101, 150]), logprobs(checkpoint(name)))


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_tiles_have_the_sizes_that_transformers_gives_them(checkpoint, name):
    sizes = [(1, 1), (3, 199), (199, 3), (24, 24), (25, 24), (71, 70), (700, 9)]
    for size in *sizes, *np.random.default_rng(0).integers(4, 400, (25, 2)).tolist():
        image, theirs = picture(*size), their_processor(checkpoint(name))
        ours = processor_for({path.name: path.read_bytes() for path in checkpoint(name).glob("*config.json")})
        ids = theirs(text=[FAMILIES[name].placeholder], images=[[image]], input_data_format="channels_last")[
            "input_ids"
        ]
        tiles = ours.tiles(files.checked([(saved(image), False)])[0])
        assert sum(tile.height * tile.width for tile in tiles) == list(ids[0]).count(3) * ours.token_side**2, size


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_merging_applies_an_adapter_to_the_tower(checkpoint, name, tmp_path):
    model = oracle(folder := checkpoint(name))
    inside = (key for key, module in model.named_modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d))
    targets = [key for key in inside if not any(part in key for part in ("text_model", "language_model", "lm_head"))]
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, r=4, lora_alpha=2, init_lora_weights=False)
    )
    model.save_pretrained(tmp_path)
    theirs = their_logprobs(model, their_inputs(their_processor(folder), CHAT), ANSWER)
    gap, unmerged = ((logprobs(folder, merge=merge) - theirs).abs().mean() for merge in (str(tmp_path), None))
    assert gap < 0.01 < unmerged / 3


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("preprocessor_config.json", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("config.json", {"vision_config": FAMILIES["gemma3"].vision | {"hidden_act": "relu6"}}, "hidden_act"),
        ("config.json", {"vision_config": FAMILIES["gemma3"].vision | {"num_hidden_layers": 1}}, "layers.1"),
    ],
)
def test_what_would_change_the_maths_is_refused_unless_for_text(kernels, tmp_path, file, change, named):
    path = make_vision_checkpoint(tmp_path, "gemma3") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(LtserveError, match=named):
        TowerBuild.of(eager_model(tmp_path), BuildSpec(str(tmp_path)), CPU)
    assert TowerBuild.of(eager_model(tmp_path), BuildSpec(str(tmp_path), text_only=True), CPU) is None


def test_a_checkpoint_that_was_stripped_of_its_tower_is_a_text_model(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "text") / "model.safetensors"
    kept = {name: tensor for name, tensor in safetensors.torch.load(path.read_bytes()).items() if "visual" not in name}
    safetensors.torch.save_file(kept, path)
    assert TowerBuild.of(eager_model(path.parent), BuildSpec(str(path.parent)), CPU) is None
