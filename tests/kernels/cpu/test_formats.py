"""Kernel = the format's own decoding, for every format."""

from itertools import product

import pytest
import torch
from msgspec.structs import replace

from ltserve.kernels import ops, packing, reference
from ltserve.layers import Linear
from ltserve.package.manifest import WeightPart, WeightSpec
from ltserve.quant.formats import CODES, E4M3, FACTOR, FORMATS, ORDER, SCALES, Int4, ScaledFormat, pack_nibbles
from ltserve.quant.rounding import quantize
from ltserve.spec.errors import LtserveError
from ltserve.worker.weights import prepare
from tests.kernels.cpu.test_ops import close
from tests.variants import ROUNDING

SHAPES = [((1,), 1), ((31,), 7), ((33,), 48), ((200, 200), 136), ((130, 6, 6), 300), ((576,), 1536)]
INT4 = [name for name, format in FORMATS.items() if isinstance(format, Int4)]


def packed(name, parts, rows, inputs):
    return prepare(
        WeightSpec("packed", tuple(WeightPart(str(i), (n, inputs)) for i, n in enumerate(rows)), name), parts
    )


def int4_part(format, codes, scales, zero_points, order):
    stored = {CODES: pack_nibbles(codes.to(torch.uint8)), SCALES: Int4.pack_scales(scales, zero_points)}
    return stored | {ORDER: order.int()} if format.actorder else stored


def random_int4(format, scales, order):
    """Random codes and zero points, under as many of each row's `scales` as it has groups."""
    scales = scales[:, : -(-len(order) // format.block_columns)]
    return int4_part(
        format, torch.randint(16, (len(scales), len(order))), scales, torch.randint(17, scales.shape), order
    )


def order_of_blocks(inputs):
    """A random order that keeps each 32 inputs together, so that `exact_activations` still round exactly."""
    blocks = torch.cat([torch.randperm(inputs // 32), torch.tensor([inputs // 32])])
    return (blocks.repeat_interleave(32)[:inputs] + torch.rand(inputs) / 2).argsort()


def encode(format, weight, order):
    """int4 has no quantizer, so it gets random values of the weight's size. They are exact in bfloat16."""
    if isinstance(format, Int4):
        scales = torch.randint(1, 16, weight.shape) * 2.0 ** (weight.abs().max().log2().floor() - 7)
        return random_int4(format, scales, order)
    return quantize(weight, format) if isinstance(format, ScaledFormat) else format.encode(weight)


def random_matrix(name, rows, inputs):
    """A random weight, fused from parts whose scales differ threefold. Returns it packed, and its decoded values."""
    format, parts, values = FORMATS[name], [], []
    order = order_of_blocks(inputs) if name in INT4 else None
    for i, count in enumerate(rows):
        weight = torch.randn(count, inputs) * torch.rand(inputs) * 3**i
        parts.append(encode(format, weight, order))
        values.append(format.decode(parts[-1], weight.shape))
    return packed(name, parts, rows, inputs), torch.cat(values)


def as_multiplied(variant, operand):
    """An operand of the backward matmul, as the variant rounds it."""
    return (operand.bfloat16() if variant in ROUNDING else operand).double()


def input_gradient(variant, d_out, values):
    return as_multiplied(variant, d_out) @ as_multiplied(variant, values)


def exact_activations(tokens, inputs):
    """Activations that every format rounds exactly: small integers, a 127 in each 16, and a power of two per 32."""
    x = torch.randint(-63, 64, (tokens, inputs)).float()
    x[:, 0::16], x[:, 1::16] = 127, 0
    return x * (2.0 ** torch.randint(-12, -4, (tokens, inputs // 32 + 1))).repeat_interleave(32, 1)[:, :inputs]


@pytest.mark.parametrize(("rows", "inputs"), SHAPES)
@pytest.mark.parametrize("name", FORMATS)
def test_linear_and_embed(name, rows, inputs):
    (matrix, values), outputs = random_matrix(name, rows, inputs), sum(rows)
    ids = torch.randperm(outputs).int()
    assert torch.equal(ops.embed(ids, matrix, name, outputs, inputs), reference.embed(ids, values))
    for tokens, bias in product((9, 100), (None, torch.randn(outputs))):  # multiplied directly, and staged
        x = exact_activations(tokens, inputs)
        expected = reference.linear(x.double(), values, None if bias is None else bias.double())
        close(ops.linear(x, matrix, bias, name, outputs), expected, 4e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_any_activations_are_within_their_rounding_and_batch_invariant(kernels, variant, name):
    matrix, values = random_matrix(name, (100,), 331)  # which ends within a round of lines
    x = torch.randn(400, 331)
    x[:, 5] *= 50  # an outlier, as real models have, must coarsen its own group alone
    x[7], x[8] = 0, x[8].abs() + 9
    together = ops.linear(x, matrix, None, name, 100)
    # Half a step of int8 in a group of 32, whose range may be halved to keep a pair's sum from saturating.
    peaks = torch.nn.functional.max_pool1d(x.abs(), 32, ceil_mode=True).repeat_interleave(32, 1)[:, :331]
    deviation = ((peaks / 127) ** 2 @ values.T**2 / 3).sqrt()
    assert ((together - x @ values.T).abs() <= 5 * deviation).all()
    for tokens in [*range(1, 20), 32, 33, 49, 64, 65, 129, 193, 385]:
        kernels.configure(variant, 1 + tokens % 3)
        assert torch.equal(ops.linear(x[5 : 5 + tokens], matrix, None, name, 100), together[5 : 5 + tokens])


@pytest.mark.parametrize("name", ["int8", "nvfp4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_saturate(name, sign):
    part = quantize(torch.tensor([[1.0], [-1.0]]).expand(2, 64), FORMATS[name])
    out = ops.linear(torch.full((1, 64), sign * 1.0), packed(name, [part], [2], 64), None, name, 2)
    torch.testing.assert_close(out, sign * torch.tensor([[64.0, -64.0]]), rtol=0.01, atol=0)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("power", [-90, 0, 90])
def test_fp4_keeps_seven_bits_of_a_groups_peak_at_any_magnitude(name, power):
    part = quantize(torch.full((1, 32), 6.0), FORMATS[name])
    peaks = torch.arange(120, 260, 0.25)[:, None] * 2.0**power
    for x in peaks, -peaks:
        out = ops.linear(x.repeat(1, 32), packed(name, [part], [1], 32), None, name, 1)
        torch.testing.assert_close(out, 6 * 32 * x, rtol=1 / 127, atol=0)


@pytest.mark.parametrize(("name", "group"), [("nvfp4", 16), ("mxfp4", 16), ("int4", 32)])
def test_every_variant_rounds_activations_alike_for_four_bit_weights(name, group):
    """Another rounding would change the replies of packages that users have stored."""
    matrix, values = random_matrix(name, [40], 256)
    steps = torch.rand(100, 256 // group, 1) + 0.5
    codes = torch.randint(-126, 127, (100, 256 // group, group)).index_fill(2, torch.tensor(3), 127)
    noise = (torch.rand(codes.shape) - 0.5) * 0.9 * (codes < 127)
    out = ops.linear(((codes + noise) * steps).flatten(1), matrix, None, name, 40)
    close(out, reference.linear((codes * steps).flatten(1).double(), values, None), 4e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_int4_codes_do_not_saturate(sign):
    part = int4_part(FORMATS["int4"], torch.full((2, 64), 15), torch.ones(2, 1), torch.tensor([[0], [16]]), None)
    out = ops.linear(torch.full((1, 64), sign * 127.0), packed("int4", [part], [2], 64), None, "int4", 2)
    assert torch.equal(out, sign * 127 * 64 * torch.tensor([[15.0, -1.0]]))


def scattered_matrix(name, outputs, inputs):
    """An int4 weight with float16 scales and any order at all. Returns it packed, its values, and that order."""
    format, order = FORMATS[name], torch.randperm(inputs)
    part = random_int4(format, torch.rand(outputs, inputs).half(), order)
    return packed(name, [part], [outputs], inputs), format.decode(part, (outputs, inputs)), order


def test_an_activation_order_scatters_groups_over_the_inputs(variant):
    name = "int4-g64-actorder"
    matrix, values, order = scattered_matrix(name, 45, 203)
    x, d_out = exact_activations(9, 203)[:, order.argsort()], torch.randn(9, 45)
    assert torch.equal(ops.embed(torch.arange(45).int(), matrix, name, 45, 203), values)
    close(ops.linear(x, matrix, None, name, 45), reference.linear(x.double(), values, None), 4e-6)
    close(ops.linear_backward(d_out, matrix, name, 203), input_gradient(variant, d_out, values), 4e-6)


def test_an_order_must_be_shared_and_in_range():
    name = "int4-actorder"
    parts = [random_int4(FORMATS[name], torch.ones(2, 1), torch.randperm(40)) for _ in range(2)]
    with pytest.raises(LtserveError, match="the same g_idx"):
        packed(name, parts, [2, 2], 40)
    with pytest.raises(RuntimeError, match="input 40 is outside"):
        packed(name, [parts[0] | {ORDER: parts[0][ORDER] + 1}], [2], 40)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_activation_reaches_its_own_token_alone(name, poison):
    x = torch.randn(3, 70)
    x[1, 66] = poison
    finite = ops.linear(x, random_matrix(name, (40,), 70)[0], None, name, 40).isfinite()
    assert finite.sum(1).tolist() == [40, 0, 40]


def every_code(name):
    """A matrix that has each code under each scale, or under a sample of the scales."""
    codes = torch.arange(256, dtype=torch.uint8)
    finite = codes[codes & 0x7F != 0x7F]
    if name == "f16":
        halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
        return {CODES: halves[halves.isfinite()].view(-1, 128)}
    if name == "int8":
        return {CODES: codes.view(torch.int8).view(8, 32), SCALES: torch.logspace(-24, 4, 8, 2).half()[:, None]}
    if name.startswith("fp8"):
        scales = torch.full((1 if name == "fp8-block" else 127, 1), 0.125)
        return {CODES: finite.view(E4M3).view(127, 2), SCALES: scales}
    if name in INT4:  # each zero point, under the extremes of f16 and under bf16 scales that f16 cannot hold
        scales = torch.tensor([2**-24, 1023 * 2**-24, -2047 / 2048, 65504, 255 * 2.0**-100, 255 * 2.0**90])
        grid = torch.cartesian_prod(scales, torch.arange(17.0))
        return int4_part(FORMATS[name], torch.arange(32).repeat(102, 1) % 16, *grid.split(1, 1), torch.randperm(32))
    nibbles = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
    if name == "nvfp4":
        return {CODES: nibbles.repeat(254, 1), SCALES: finite.view(E4M3)[:, None], FACTOR: torch.tensor(4.0)}
    return {CODES: nibbles.repeat(240, 2), SCALES: codes[:240, None]}


def matrix_of_every_code(name):
    """Returns `every_code` packed, and its decoded values."""
    part = every_code(name)
    rows, inputs = len(part[CODES]), part[CODES].shape[1] * FORMATS[name].codes_in_element
    return packed(name, [part], [rows], inputs), FORMATS[name].decode(part, (rows, inputs))


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "bf16"])
def test_every_code_decodes_exactly_in_the_kernels(name):
    matrix, values = matrix_of_every_code(name)
    rows, inputs = values.shape
    assert torch.equal(ops.embed(torch.arange(rows).int(), matrix, name, rows, inputs), values)
    assert torch.equal(ops.linear(127 * torch.eye(inputs), matrix, None, name, rows), 127 * values.T)


@pytest.mark.parametrize("name", ["fp8", "fp8-block"])
@pytest.mark.parametrize("power", [-100, 15, 16, 100])
@pytest.mark.parametrize("flushing", [False, True])
def test_fp8_is_exact_at_any_size_and_where_subnormals_are_flushed(kernels, variant, name, power, flushing):
    kernels.configure(variant, 1)  # flushing is set for this thread alone
    part = every_code(name)
    matrix, values = packed(name, [part], [127], 2), FORMATS[name].decode(part, (127, 2))
    torch.set_flush_denormal(flushing)
    try:
        out = ops.linear(-(2.0**power) * torch.eye(2), matrix, None, name, 127)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(out, -(2.0**power) * values.T)


@pytest.mark.parametrize("tokens", [1, 128])  # multiplied directly, and staged
def test_f16_subnormals_survive_where_float32_subnormals_are_flushed(kernels, variant, tokens):
    kernels.configure(variant, 1)  # flushing is set for this thread alone
    part = every_code("f16")
    values = part[CODES].float()
    matrix = packed("f16", [part], [len(values)], 128)
    torch.set_flush_denormal(True)
    try:
        out = ops.linear(torch.eye(tokens, 128), matrix, None, "f16", len(values))
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(out, values.T[:tokens])


@pytest.mark.parametrize("name", FORMATS)
def test_packing_adds_next_to_nothing(name):
    implied = sum(
        dtype.itemsize * torch.Size(shape).numel() for dtype, shape in FORMATS[name].layout((4096, 4096)).values()
    )
    assert implied <= packing.packed_bytes(name, 4096, 4096) < 1.003 * implied


@pytest.mark.parametrize("name", FORMATS)
def test_ranks_that_cut_through_blocks_add_up_to_the_whole(name):
    format, weight = FORMATS[name], torch.randn(150, 300) * torch.rand(150, 1)
    stored = encode(format, weight, order_of_blocks(300) if name in INT4 else None)
    values, x, total = format.decode(stored, weight.shape), exact_activations(3, 300), 0
    x[:, 0::8], x[:, 1::8] = x[:, 0::16].repeat_interleave(2, 1)[:, :38], 0  # each piece of a group keeps its peak
    for span in range(40), range(40, 200), range(200, 300):
        layer = Linear(300, {"w": 150})
        layer.weight.spec = replace(layer.weight.spec, format=name)
        layer.keep_outputs([range(70, 141)], 1)
        layer.keep_inputs(span, 1, 1)
        layer.weight.data = prepare(layer.weight.spec, [stored])
        total += layer(x[:, span.start : span.stop])
    close(total, reference.linear(x.double(), values[70:141], None), 4e-6)
