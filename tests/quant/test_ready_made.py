"""Other tools' quantized checkpoints dequantize to the same values here, or are refused by name."""

import copy
import json
import re
import shutil
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.entrypoints.convert.converters import ModelOptConverter
from huggingface_hub import hf_hub_download
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization.quant_primitives import dequantize_affine
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import ltserve
from ltserve.compile import precision, tensors
from ltserve.layers.weight import weights_of
from ltserve.models.checkpoint import store_of
from ltserve.quant.formats import CODES, E4M3, FACTOR, FORMATS, ORDER, SCALES, Int4
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import SIXTEEN_BIT, BuildSpec
from ltserve.spec.target import CPU
from tests.checkpoints import TINY, oracle_logprobs, random_ids, served_logprobs
from tests.harness import SMOL, compile_package, serving
from tests.quant import producers
from tests.quant.producers import configure, edit_tensors, read_tensors

GATE, UP = "model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"
FP8_KV = ct.QuantizationArgs(num_bits=8, type="float", strategy="tensor")


def preset(name, **options):
    return partial(producers.compressed_tensors, groups={name: ["Linear"]}, **options)


def autofp8(extras, **written):
    written = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"], **written}
    options = {"weight_block_size": None, "scales": "weight_scale", "extras": ["input_scale", *extras]}
    return partial(producers.transformers_fp8, written=written, **options)


UNIFORM = {
    "ct-channel": ("fp8", preset("FP8_DYNAMIC")),
    "ct-tensor": ("fp8", preset("FP8")),
    "ct-kv-cache": ("fp8", preset("FP8", kv_cache=FP8_KV)),
    "ct-block": ("fp8-block", preset("FP8_BLOCK")),
    "ct-nvfp4": ("nvfp4", preset("NVFP4A16")),
    "ct-nvfp4-w4a4": ("nvfp4", preset("NVFP4")),
    "ct-mxfp4": ("mxfp4", preset("MXFP4A16")),
    "ct-mxfp4-w4a4": ("mxfp4", preset("MXFP4")),
    "hf-block": ("fp8-block", producers.transformers_fp8),
    "hf-block-ue8m0": ("fp8-block", partial(producers.transformers_fp8, scale_fmt="ue8m0")),
    "hf-block-by-default": ("fp8-block", partial(producers.transformers_fp8, written={"quant_method": "fp8"})),
    "hf-tensor": (
        "fp8",
        partial(
            producers.transformers_fp8, weight_block_size=None, activation_scheme="static", extras=["activation_scale"]
        ),
    ),
    "autofp8": ("fp8", autofp8([])),
    "autofp8-kv-cache": ("fp8", autofp8(["k_scale", "v_scale"], kv_cache_scheme="static")),
    "autofp8-one-kv-scale": ("fp8", autofp8(["kv_scale"], kv_cache_scheme="static")),
    "modelopt": ("nvfp4", producers.modelopt_nvfp4),
    "modelopt-config-alone": ("nvfp4", partial(producers.modelopt_nvfp4, in_file=False)),
    "modelopt-file-alone": ("nvfp4", partial(producers.modelopt_nvfp4, in_config=False)),
    "modelopt-fp8": ("fp8", producers.modelopt_fp8),
    "modelopt-channel": ("fp8", partial(producers.modelopt_scaled_fp8, algorithm="FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt-block": ("fp8-block", partial(producers.modelopt_scaled_fp8, algorithm="fp8_pb_wo")),
}


@pytest.fixture(scope="module")
def model():
    return producers.make_model()


@pytest.fixture(scope="module")
def made(model, tmp_path_factory):
    @cache
    def made(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, UNIFORM[kind][1](model, folder)

    return made


@pytest.fixture
def copied(made, tmp_path):
    return lambda kind: shutil.copytree(made(kind)[0], tmp_path / kind)


def load(folder):
    """Runs the compiler's steps except the export. Returns each quantized matrix's format, tensors and values."""
    model, store = ltserve.from_pretrained(folder), store_of(ltserve.Checkpoint(folder))
    precision.assign(model, store, BuildSpec(str(folder)), store.formats(), CPU)
    specs = [weight.spec for weight in weights_of(model)]
    tensors.check_names(store, specs)
    held, found = dict(tensors.stored(store, specs)), {}
    for spec in specs:
        for part in spec.parts if spec.format not in SIXTEEN_BIT else ():
            stored = {suffix: held[part.name + suffix] for suffix in FORMATS[spec.format].suffixes}
            values = FORMATS[spec.format].decode(stored, part.shape)
            found[part.name] = SimpleNamespace(format=spec.format, stored=stored, values=values)
    return found


def refused(folder, *named):
    with pytest.raises(LtserveError) as caught:
        load(folder)
    assert all(word in str(caught.value) for word in named), caught.value


def assert_as_produced(folder, expected):
    found, saved = load(folder), read_tensors(folder)
    assert found.keys() == expected.keys()
    for name, matrix in found.items():
        codes = saved.get(f"{name}_packed", saved.get(name))
        assert torch.equal(matrix.stored[CODES].view(torch.uint8), codes.view(torch.uint8))
        # NVFP4 has three terms, and either side rounds at most twice in combining them, by 2^-24 each time.
        rtol = 4 * 2**-24 if matrix.format == "nvfp4" else 0
        torch.testing.assert_close(matrix.values, expected[name], rtol=rtol, atol=0)
    return found


@pytest.mark.parametrize("kind", UNIFORM)
def test_weights_are_what_their_producer_says(model, made, kind):
    found = assert_as_produced(*made(kind))
    assert [matrix.format for matrix in found.values()] == [UNIFORM[kind][0]] * 14
    for name, matrix in found.items():  # or the fixture itself has gone wrong
        original = model.get_parameter(name).data.float()
        assert (matrix.values - original).norm() < 0.15 * original.norm()


@pytest.mark.parametrize(
    ("kind", "scale"),
    [("ct-tensor", "input_scale"), ("ct-nvfp4-w4a4", "input_global_scale"), ("ct-kv-cache", "self_attn.k_scale")],
)
def test_static_scales_are_dropped_only_if_the_config_declares_them(copied, kind, scale):
    folder = copied(kind)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    for group in config["config_groups"].values():
        group["input_activations"] = group["input_activations"] if kind == "ct-kv-cache" else None
    configure(folder, config | {"kv_cache_scheme": None})
    refused(folder, "would ignore", scale)


def test_mixed_precision_ranks_names_then_patterns_then_classes(model, tmp_path):
    groups = {
        "FP8_DYNAMIC": ["Linear"],
        "NVFP4": ["re:.*(gate|up|down)_proj$"],
        "MXFP4A16": ["model.layers.0.mlp.down_proj"],
        "FP8_BLOCK": ["re:.*o_proj"],
    }
    ignore = ["lm_head", "re:.*1.mlp.down_proj"]
    found = assert_as_produced(tmp_path, producers.compressed_tensors(model, tmp_path, groups=groups, ignore=ignore))
    first = [matrix.format for name, matrix in sorted(found.items()) if ".0." in name]
    assert first == ["mxfp4", "nvfp4", "nvfp4", "fp8", "fp8-block", "fp8", "fp8"]  # down, gate, up, k, o, q, v
    assert "model.layers.1.mlp.down_proj.weight" not in found


def test_of_two_groups_with_one_target_the_later_counts(copied, made):
    folder = copied("ct-channel")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    earlier = ct.preset_name_to_scheme("FP8_BLOCK", ["Linear"]).model_dump(mode="json")
    configure(folder, config | {"config_groups": {"earlier": earlier, **config["config_groups"]}})
    assert_as_produced(folder, made("ct-channel")[1])


def test_a_quantized_head_and_embedding(tmp_path):
    groups = {"FP8_DYNAMIC": ["Linear"], "NVFP4A16": ["Embedding"]}
    expected = producers.compressed_tensors(
        producers.make_model(tie_word_embeddings=False), tmp_path, groups=groups, ignore=[]
    )
    found = assert_as_produced(tmp_path, expected)
    assert (found["lm_head.weight"].format, found["model.embed_tokens.weight"].format) == ("fp8", "nvfp4")


@pytest.mark.parametrize(
    ("groups", "named"),
    [
        ({"FP8_DYNAMIC": ["Linear"], "NVFP4A16": [UP]}, [f"{GATE}.weight is fp8", f"{UP}.weight is nvfp4"]),
        ({"FP8_DYNAMIC": ["re:.*q_proj"]}, ["q_proj.weight is fp8", "k_proj.weight is bf16"]),
    ],
)
def test_fused_projections_need_one_format(model, tmp_path, groups, named):
    producers.compressed_tensors(model, tmp_path, groups=groups)
    refused(tmp_path, *named)


# Every code

BYTES = torch.arange(256, dtype=torch.uint8)
FINITE_E4M3 = BYTES[BYTES & 0x7F != 0x7F].view(E4M3)


def every_code(format):
    """A matrix with every code in it, and an outside library's values for it."""
    if format == "bf16":
        codes = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
        codes = codes[codes.isfinite()][None]
        return {CODES: codes}, (codes.view(torch.int16).int() << 16).view(torch.float32)
    if format == "f16":
        codes = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
        codes = codes[codes.isfinite()][None]
        return {CODES: codes}, torch.from_numpy(codes.numpy().astype("float32"))
    if format == "int8":
        codes, scales = BYTES.view(torch.int8).repeat(2, 1), torch.linspace(1e-3, 3, 16).half().view(2, 8)
        return {CODES: codes, SCALES: scales}, dequantize_affine(codes, (1, 32), scales.float(), None, torch.int8)
    if format.startswith("fp8"):
        codes = torch.cat([FINITE_E4M3, FINITE_E4M3[:2]]).repeat(256, 1)
        scales = torch.tensor([[1, 0.3], [1e-4, 7]]) if format == "fp8-block" else torch.linspace(1, 1e-3, 256)[:, None]
        return {CODES: codes, SCALES: scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    if format.startswith("int4"):  # every byte, and a row for each zero point
        size, elements = FORMATS[format].block_columns, torch.stack([BYTES % 16, BYTES // 16], 1).flatten()
        scales = torch.linspace(1e-6, 3, 17 * 512 // size).half().view(17, -1)
        zero_points = torch.arange(17)[:, None].expand(scales.shape)
        values = dequantize_affine(elements.repeat(17, 1), (1, size), scales.float(), zero_points, torch.uint8)
        stored = {CODES: BYTES.repeat(17, 1), SCALES: Int4.pack_scales(scales, zero_points)}
        if FORMATS[format].actorder:
            return stored | {ORDER: torch.arange(512).int().roll(-1)}, values.roll(1, 1)
        return stored, values
    # Every byte, so each code is in both halves, and a row for each scale.
    if format == "nvfp4":
        codes, scales, factor = BYTES.repeat(254, 1), FINITE_E4M3[:, None].repeat(1, 32), torch.tensor(2.0**-7)
        values = NVFP4Tensor(codes, scales, 16, torch.float32, factor).dequantize()
        return {CODES: codes, SCALES: scales, FACTOR: factor}, values
    assert format == "mxfp4"
    codes, scales = BYTES.repeat(255, 1), BYTES[:255, None].repeat(1, 16)
    values = to_dtype(codes, scales.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, 32, torch.float32)
    return {CODES: codes, SCALES: scales}, values


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_decodes_bit_for_bit_as_elsewhere(format):
    stored, expected = every_code(format)
    FORMATS[format].check("all", stored, tuple(expected.shape))
    assert torch.equal(
        FORMATS[format].decode(stored, tuple(expected.shape)).view(torch.int32), expected.view(torch.int32)
    )


# Scales


@pytest.mark.parametrize(
    ("kind", "grid"), [("hf-block", (2, 2)), ("ct-block", (2, 2)), ("ct-channel", (200, 1)), ("ct-tensor", (200, 1))]
)
def test_a_200_by_136_weight(tmp_path, kind, grid):
    """Block sizes inferred from the shapes would wrongly be 100x68."""
    expected = UNIFORM[kind][1](producers.make_model(hidden_size=136, intermediate_size=200), tmp_path)
    up = assert_as_produced(tmp_path, expected)[f"{UP}.weight"]
    assert (up.values.shape, up.stored[SCALES].shape) == ((200, 136), grid)


def test_a_global_scale_divides_in_one_dialect_and_multiplies_in_the_other(made, copied):
    theirs, folder = made("modelopt")[0], copied("ct-nvfp4-w4a4")
    saved = {name: tensor for name, tensor in read_tensors(theirs).items() if name.startswith(UP)}
    converted = ModelOptConverter(quant_algo="NVFP4", targets=["re:.*_proj"]).process(saved)
    assert converted[f"{UP}.weight_global_scale"] > 1000
    edit_tensors(folder, converted)
    ours = [load(each)[f"{UP}.weight"].values for each in (theirs, folder)]
    torch.testing.assert_close(*ours, rtol=4 * 2**-24, atol=0)  # two reciprocals and two multiplications


@pytest.mark.parametrize("kind", ["ct-nvfp4", "modelopt"])
def test_gate_and_up_keep_their_own_global_scales(made, kind):
    found = assert_as_produced(*made(kind))
    gate, up = (FORMATS["nvfp4"].for_kernel(found[f"{name}.weight"].stored)[1] for name in (GATE, UP))
    assert gate.shape == up.shape == (224,)
    assert (gate > 2.5 * up).all()


def test_a_tensor_that_comes_fused_is_refused(copied):
    folder = copied("modelopt")
    saved, fused = read_tensors(folder), UP.replace("up_proj", "gate_up_proj")
    changes = {name: None for name in saved if name.startswith((GATE, UP))}
    for part in ("weight", "weight_scale"):
        changes[f"{fused}.{part}"] = torch.cat([saved[f"{GATE}.{part}"], saved[f"{UP}.{part}"]])
    edit_tensors(folder, changes | {f"{fused}.weight_scale_2": saved[f"{GATE}.weight_scale_2"]})
    refused(folder, "lacks", f"{GATE}.weight")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_an_mxfp4_scale_byte_is_an_exponent(copied, dtype):
    folder = copied("ct-mxfp4")
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(224, 10)
    scales = torch.full((224, 5), 124, dtype=torch.uint8)
    edit_tensors(folder, {f"{UP}.weight_packed": codes, f"{UP}.weight_scale": scales.view(dtype)})
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert torch.equal(load(folder)[f"{UP}.weight"].values, torch.cat([sizes, -sizes]).repeat(224, 10) / 8)
    scales[-1, -1] = 255
    edit_tensors(folder, {f"{UP}.weight_scale": scales.view(dtype)})
    refused(folder, f"scales of {UP}.weight", "NaN")


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("hf-block", "weight_scale_inv"),
        ("hf-tensor", "weight_scale_inv"),
        ("autofp8", "weight_scale"),
        ("ct-channel", "weight_scale"),
        ("ct-mxfp4", "weight_scale"),
        ("ct-nvfp4", "weight_scale"),
        ("ct-nvfp4", "weight_global_scale"),
        ("modelopt", "weight_scale_2"),
    ],
)
def test_a_missing_scale_is_named(copied, kind, part):
    folder = copied(kind)
    edit_tensors(folder, {f"{UP}.{part}": None})
    refused(folder, "lacks", f"{UP}.{part}")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("hf-block", f"{UP}.weight_scale"),
        ("hf-tensor", f"{UP}.weight_scale"),
        ("hf-block", "model.embed_tokens.weight_scale_inv"),
        ("ct-channel", f"{UP}.weight_zero_point"),
        ("ct-channel", f"{UP}.input_scale"),
        ("ct-nvfp4", f"{UP}.weight_g_idx"),
        ("ct-nvfp4", f"{UP}.weight"),
        ("ct-mxfp4", f"{UP}.weight_global_scale"),
        ("modelopt", f"{UP}.pre_quant_scale"),
    ],
)
def test_an_unused_tensor_is_named(copied, kind, name):
    folder = copied(kind)
    edit_tensors(folder, {name: torch.ones(1)})
    refused(folder, name)


def last_byte(byte):
    def change(tensor):
        tensor.view(torch.uint8)[-1, -1] = byte
        return tensor

    return change


@pytest.mark.parametrize(
    ("kind", "part", "change", "named"),
    [
        ("hf-block", "weight", last_byte(0x7F), "NaN"),
        ("ct-channel", "weight", last_byte(0xFF), "NaN"),
        ("ct-nvfp4", "weight_scale", last_byte(0x7F), "NaN"),
        ("modelopt", "weight_scale", last_byte(0xFF), "NaN"),
        ("hf-block-ue8m0", "weight_scale_inv", last_byte(0xFF), "NaN"),
        ("hf-block", "weight_scale_inv", lambda scales: scales / 0, "infinite"),
        ("ct-tensor", "weight_scale", lambda scale: scale * torch.nan, "NaN"),
        ("ct-nvfp4", "weight_global_scale", torch.zeros_like, "positive and finite"),
        ("modelopt", "weight_scale_2", lambda scale: scale * torch.nan, "positive and finite"),
        ("modelopt", "weight_scale_2", lambda scale: scale.repeat(2), "one float"),
        ("modelopt", "weight_scale_2", lambda scale: torch.tensor(1, dtype=torch.uint8), "uint8"),
        ("ct-tensor", "weight_scale", lambda scale: scale.repeat(224, 1), "one float"),
        ("ct-channel", "weight_scale", lambda scales: scales[:1], "shape [1, 1]"),
        ("hf-block", "weight_scale_inv", lambda scales: scales[:1], "shape [1, 2]"),
        ("hf-block", "weight_scale_inv", lambda scales: scales.to(torch.uint8), "uint8"),
        ("ct-mxfp4", "weight_scale", lambda scales: scales.float(), "float32"),
        ("ct-tensor", "weight", lambda codes: codes[0, 0], "shape []"),
        ("hf-block", "weight", lambda codes: codes.view(torch.float8_e5m2), "e5m2"),
        ("hf-block", "weight", lambda codes: codes.bfloat16(), "is bf16"),
    ],
)
def test_a_bad_tensor_is_named(copied, kind, part, change, named):
    folder = copied(kind)
    edit_tensors(folder, {f"{UP}.{part}": change(read_tensors(folder)[f"{UP}.{part}"].clone())})
    with pytest.raises(LtserveError, match=re.escape(named)) as caught:
        load(folder)
    assert UP in str(caught.value)


# Configs


def ct_config(name, targets=("Linear",), **weights):
    group = ct.preset_name_to_scheme(name, list(targets)).model_dump(mode="json")
    group["weights"] |= weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 8}, "bits 8"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ("fp8", "quantization_config is invalid"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "[1, 32]"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ({"quant_method": "fp8", "transform_config": {"name": "SpinQuant"}}, "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_method": "modelopt"}, "quant_algo"),
        (producers.modelopt_config(group_size=32), "group_size 32"),
        (ct_config("W4A16", num_bits=3), '"type":"int","num_bits":3'),
        (ct_config("W8A8"), '"type":"int","num_bits":8'),
        (ct_config("MXFP8"), '"group_size":32'),
        (ct_config("FP8", symmetric=False), '"symmetric":false'),
        (ct_config("FP8_BLOCK", block_structure=[64, 64]), "[64,64]"),
        (ct_config("NVFP4", group_size=32), '"group_size":32'),
        (ct_config("FP8") | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (ct_config("FP8") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (ct_config("FP8", ["re:("]), "'re:('"),
        (ct_config("FP8", ["re:a{99999999999999999999}"]), "not a valid pattern"),
        (ct_config("FP8_DYNAMIC", ["re:.*self_attn"]), "does not cover"),
        (None, "weight_scale"),
    ],
)
def test_an_unknown_scheme_is_named(copied, config, named):
    folder = copied("ct-channel")
    configure(folder, config)
    refused(folder, named)


# End to end


@pytest.mark.parametrize(("kind", "tolerance"), [("hf-block", 0.015), ("ct-nvfp4-w4a4", 0.04)])
@pytest.mark.slow
def test_served_logprobs_are_those_of_the_producers_weights(tmp_path, kind, tolerance):
    """The kernels round activations: by about 0.16% to bfloat16, and 0.45% to int8 in groups of 16. Eight matmuls in
    a row do so, and the log-probabilities vary by 0.6, so they move by 0.003 and 0.008. We allow five times that.
    """
    model, folder, ids = producers.make_model(vocab_size=TINY["vocab_size"]), tmp_path / kind, random_ids(64)
    values = UNIFORM[kind][1](model, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    oracle = copy.deepcopy(model).float()

    def logprobs(changes):
        oracle.load_state_dict(values | changes, strict=False)
        return oracle_logprobs(oracle, ids)

    expected, gate, up = logprobs({}), f"{GATE}.weight", f"{UP}.weight"
    ratio = values[gate].abs().max() / values[up].abs().max()
    mistakes = [
        {gate: values[gate] / ratio, up: values[up] * ratio},  # swapped scales
        {gate: values[gate] / ratio},  # one scale for both
        {up: values[up] * ratio},
        {up: values[up] / values[up].abs().max() * 448},  # no scale
        {up: torch.cat([values[up][:128], values[up][128:] / 2])},  # the partial block has its neighbour's
    ]
    assert all((logprobs(mistake) - expected).abs().max() > 3 * tolerance for mistake in mistakes)
    with serving(compile_package(folder, tmp_path / "model.pt2")) as server:
        torch.testing.assert_close(served_logprobs(server, ids), expected, atol=tolerance, rtol=0)
