"""Tiny vision-language checkpoints, pictures, and what transformers makes of them."""

import io
import json
import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from ltserve.images.files import to_data_url
from tests.checkpoints import VARIETIES, make_checkpoint, oracle

_ROWS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = ["<pad>", "<|im_start|>", "<|im_end|>", "<image>", "<boi>", "<eoi>", "[IMG_BREAK]", "[IMG_END]"]
_SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|video_pad|>", "<|video|>", *_ROWS]
IMAGE, BOI, EOI = 3, 4, 5
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}


def _family(vision, config, processor, image_processor, settings, placeholder="<image>", text=None, **options):
    return SimpleNamespace(**locals())


_IDEFICS3 = _family(
    _TOWER | {"image_size": 24},
    {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0},
    "Idefics3",
    "Idefics3",
    {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}},
    text={},
    image_seq_len=9,
)
# As in SmolVLM2-2.2B, a tile is not a whole number of patches.
_UNEVEN = {
    "vision": _TOWER | {"image_size": 27},
    "settings": _IDEFICS3.settings | {"max_image_size": {"longest_edge": 27}},
}
_QWEN = _family(
    {"depth": 3, "hidden_size": 48, "intermediate_size": 56, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
    | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25},
    {"image_token_id": IMAGE, "vision_start_token_id": BOI, "vision_end_token_id": EOI},
    "Qwen3VL",
    "Qwen2VL",
    {"size": {"shortest_edge": 16 * 24, "longest_edge": 80 * 80}, "patch_size": 4},
    "<boi><image><eoi>",
    video_processor=None,
)
FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": SimpleNamespace(**vars(_IDEFICS3) | _UNEVEN),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": _family(
        _TOWER | {"image_size": 48, "vision_use_head": False},
        {"image_token_index": IMAGE, "boi_token_index": BOI, "eoi_token_index": EOI, "mm_tokens_per_image": 36},
        "Gemma3",
        "Gemma3",
        {"size": {"height": 48, "width": 48}},
        "<boi>",
        image_seq_length=36,
    ),
    "gemma4": _family(
        _TOWER
        | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 220}
        | {"use_clipped_linears": True, "standardize": True},
        {"image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI},
        "Gemma4",
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        text=VARIETIES["gemma4"] | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 512},
        feature_extractor=None,
        video_processor=None,
    ),
    "mistral3": _family(
        _TOWER | {"head_dim": 24, "hidden_act": "silu", "image_size": 128},
        {"image_token_index": IMAGE, "spatial_merge_size": 2},
        "Pixtral",
        "Pixtral",
        {"size": {"longest_edge": 90}, "patch_size": 4},
        patch_size=4,
        spatial_merge_size=2,
        image_token="<image>",
    ),
}


def _image_processor(family):
    return getattr(transformers, f"{family.image_processor}ImageProcessorPil")(**_COLOURS, **family.settings)


def make_vision_checkpoint(folder, model_type, **settings):
    family = FAMILIES[model_type]
    text = (VARIETIES[model_type] if family.text is None else family.text) | {"vocab_size": 512, "pad_token_id": 0}
    make_checkpoint(folder, model_type, outer=family.config | {"vision_config": family.vision}, **text | settings)
    _image_processor(family).save_pretrained(folder)
    return with_byte_tokenizer(folder, family.placeholder)


def with_byte_tokenizer(folder, placeholder=""):
    """Gives a checkpoint a tokenizer of 512 tokens, with one for each byte."""
    pieces = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += (f"w{i}" for i in range(len(pieces), 512))  # so that whatever the model says has a text
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|im_end|>", "pad_token": "<pad>", "image_token": "<image>", "boi_token": "<boi>"}
    named |= dict.fromkeys(("eoi_token", "boa_token", "eoa_token"), "<eoi>")
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PLACEHOLDER", placeholder))
    return folder


@cache
def their_processor(folder):
    family = FAMILIES[json.loads((folder / "config.json").read_text())["model_type"]]
    parts = {"tokenizer": transformers.TokenizersBackend.from_pretrained(folder), **family.options}
    # Without torchvision there are no video processors, and Pixtral must take its sizes from its Pillow processor.
    pixtral = "transformers.models.pixtral"
    sys.modules.setdefault(
        f"{pixtral}.image_processing_pixtral", import_module(f"{pixtral}.image_processing_pil_pixtral")
    )
    module = import_module(
        "transformers.models.{0}.processing_{0}".format(family.processor.lower().replace("vl", "_vl"))
    )
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(module, f"{family.processor}Processor")(image_processor=_image_processor(family), **parts)


def their_inputs(processor, messages, **options):
    """transformers' inputs for a chat in OpenAI's shape."""
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    images = [transformers.image_utils.load_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
    plain = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    prompt = processor.tokenizer.apply_chat_template(
        plain, chat_template=processor.chat_template, tokenize=False, **{"add_generation_prompt": True} | options
    )
    return processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def their_logprobs(model, inputs, answer):
    """The log-probability that transformers gives each token of the `answer`."""
    answer, inputs = torch.tensor([answer]), dict(inputs)
    for name, extra in ("input_ids", answer), ("attention_mask", answer * 0 + 1):
        inputs[name] = torch.cat([inputs[name], extra], 1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], answer * 0], 1)
    logits = model(**inputs, use_cache=False).logits[0, -answer.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, answer.T)[:, 0]


def tiny_logprobs(folder, messages, answer):
    return their_logprobs(oracle(folder), their_inputs(their_processor(folder), messages), answer)


def picture(height, width, seed=0):
    """Blurred noise, which keeps its detail when it is resized."""
    noise = np.random.default_rng(seed).integers(0, 256, (height // 6 + 2, width // 6 + 2, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def part(image, **fields):
    """An `image_url` part, from a picture or a file's bytes."""
    url = to_data_url(image if isinstance(image, bytes) else saved(image))
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def asking(*content):
    """A chat of one user message, from texts, parts and pictures."""
    parts = ({"type": "text", "text": each} if isinstance(each, str) else each for each in content)
    return [{"role": "user", "content": [each if isinstance(each, dict) else part(each) for each in parts]}]
