"""Each family loads from a quantized checkpoint, with exactly the values of the same checkpoint dequantized."""

import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ltserve.compile import precision, tensors
from ltserve.compile.outline import shape_of
from ltserve.layers.weight import weights_of
from ltserve.models.checkpoint import store_of
from ltserve.models.pretrained import from_pretrained
from ltserve.quant.formats import E4M3, FORMATS
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec
from ltserve.spec.target import CPU
from tests.checkpoints import VARIETIES, make_checkpoint, oracle, oracle_logprobs, random_ids, served_logprobs
from tests.harness import serving
from tests.quant.int4_producers import pack_awq, pack_gptq, round_to_int4
from tests.quant.producers import configure, edit_tensors, read_tensors
from tests.quant.test_int4 import AWQ, GPTQ
from tests.quant.test_ready_made import ct_config

ALIGNED = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128, "head_dim": 64}


def is_projection(name, tensor):
    in_block = (".layers." in name or ".h." in name) and tensor.ndim > 1 and tensor.shape[1] > 1  # no convolution
    return in_block and not any(part in name for part in ("router", ".gate.", "bias"))


def by_channel(name, weight):
    scales = weight.abs().amax(-1, keepdim=True).float() / 448
    codes = (weight / scales).to(E4M3)
    return {name: codes, f"{name}_scale": scales}, codes.float() * scales


def by_block(name, weight):
    scales = (1 + torch.rand(*weight.shape[:-2], *(-(-size // 128) for size in weight.shape[-2:]))) / 256
    expanded = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / expanded).to(E4M3)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * expanded


def int4(name, weight, pack, actorder):
    """As its producers do, this leaves out stacks of experts, and any matrix that would not fill whole words."""
    if weight.ndim > 2 or any(size % 8 for size in weight.shape):
        return {}, weight
    is_conv1d = ".c_" in name
    options = {"zero_points": range(7, 10), "actorder": actorder, "dtype": torch.float16}
    rounded = round_to_int4(weight.T if is_conv1d else weight, 32, **options)
    packed = {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in pack(rounded).items()}
    return packed | {name: None}, rounded.values.T if is_conv1d else rounded.values


def gptq(name, weight):
    return int4(name, weight, pack_gptq, actorder=True)


def awq(name, weight):
    return int4(name, weight, pack_awq, actorder=False)


def mxfp4(name, weight):
    if weight.ndim == 2:
        return {}, weight
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
    return {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


CONFIGS = {
    by_channel: ct_config("FP8_DYNAMIC"),
    by_block: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    gptq: GPTQ | {"group_size": 32, "desc_act": True},
    awq: AWQ | {"group_size": 32},
    mxfp4: {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.router"]},
}


def quantized_and_not(folder, model_type, scheme, **settings):
    """Returns a quantized checkpoint, and one with its values in float32."""
    plain = make_checkpoint(folder / "plain", model_type, **VARIETIES[model_type] | settings)
    return quantized_copy(plain, folder / "quantized", scheme), plain


def quantized_copy(plain, quantized, scheme):
    """Also gives `plain` the values that the copy's codes stand for."""
    stored, values = {}, {}
    shutil.copytree(plain, quantized)
    for name, weight in read_tensors(plain).items():
        if is_projection(name, weight):
            parts, dequantized = scheme(name, weight)
            stored, values[name] = stored | parts, dequantized.float().contiguous()
    edit_tensors(plain, values)
    edit_tensors(quantized, stored)
    configure(quantized, CONFIGS[scheme])
    return quantized


def loaded_values(folder):
    """Returns each tensor's format and values, read as a compile reads them."""
    model = from_pretrained(folder)
    store, specs = store_of(model.checkpoint), (weight.spec for weight in weights_of(model))
    precision.assign(model, store, BuildSpec(str(folder)), store.formats(), CPU)
    tensors.check_names(store, specs := list(specs))
    return {
        part.name: FORMATS[spec.format].decode(tensors.read(store, spec, part), part.shape)
        if part.name in store.formats()
        else store.tensor(part.name).float()
        for spec in specs
        for part in spec.parts
    }, store.formats()


@pytest.mark.parametrize(
    ("model_type", "scheme", "settings"),
    [
        *((name, by_channel, {}) for name in VARIETIES if name not in ("gpt2", "gpt_oss", "qwen3_vl_moe")),
        *((name, gptq, {}) for name in ("gpt2", "phi3", "gemma3", "deepseek_v3")),
        ("gpt_oss", mxfp4, {}),
        *((name, by_block, {}) for name in ("deepseek_v3", "qwen3_5", "qwen3_next", "nemotron_h")),
        ("qwen3_vl_moe", by_block, ALIGNED | {"hidden_size": 384}),
        ("phi3", by_block, {"hidden_size": 256, "intermediate_size": 128, "rope_parameters": None}),
    ],
)
def test_the_values_are_those_of_the_dequantized_checkpoint(tmp_path, model_type, scheme, settings):
    quantized, plain = quantized_and_not(tmp_path, model_type, scheme, vocab_size=512, **settings)
    (found, formats), (expected, _) = loaded_values(quantized), loaded_values(plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert set(formats.values()) == {shape_of(BuildSpec(str(quantized))).quant}


def test_a_split_through_a_block_of_scales_is_refused(tmp_path):
    with pytest.raises(LtserveError, match=r"qkv_proj\.weight has block FP8 scales that .*k_proj\.weight shares"):
        loaded_values(quantized_and_not(tmp_path, "phi3", by_block, vocab_size=512)[0])


def test_fused_projections_in_different_formats_are_refused(tmp_path):
    """The key projection's 12 outputs do not fill AWQ's words of eight, so it stays in 16 bits."""
    with pytest.raises(
        LtserveError, match=r"need the same format, and .*k_proj\.weight is bf16, .*q_proj\.weight is int4"
    ):
        loaded_values(quantized_and_not(tmp_path, "qwen2", awq, vocab_size=512)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "scheme"), [("gpt_oss", mxfp4), ("deepseek_v3", by_block), ("nemotron_h", by_block)]
)
def test_served_logprobs_are_those_of_the_dequantized_checkpoint(tmp_path, model_type, scheme):
    """The kernels round activations to 8 or 16 bits, which the bound allows for."""
    (quantized, plain), ids = quantized_and_not(tmp_path, model_type, scheme), random_ids(300)
    with serving(quantized, "--tp", 2) as server:
        assert (served_logprobs(server, ids) - oracle_logprobs(oracle(plain), ids)).abs().median() < 0.02
