"""Triton kernel = reference, computed in float64; and the kernels are batch invariant."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from ltserve.kernels import device, ops, reference
from ltserve.kernels.activations import ACTIVATIONS
from ltserve.kernels.triton import tiling
from ltserve.kernels.triton.launch import INTERPRETED
from ltserve.layers.slots import LoraSlots
from ltserve.package.adapter import Factors
from ltserve.package.manifest import Projection
from ltserve.quant.formats import FORMATS
from ltserve.spec.step import LONG_ROPE
from ltserve.spec.target import FEW_TOKENS
from ltserve.spec.training import PackedSequence
from ltserve.training import dense
from ltserve.training.packed import PackedTokens
from tests.kernels.cpu.test_formats import matrix_of_every_code, random_matrix
from tests.kernels.cpu.test_sample import SETTINGS

MANY = FEW_TOKENS + 3
# The last has several spans, and several tiles of outputs, of which the last is not full.
SHAPES = [((1,), 1), ((33,), 50), ((130, 6, 6), 1100)]
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11, "tf32": 2**-10}  # an operand's largest relative error. TF32 truncates


def close(actual, expected, tolerance=4e-6):
    """`tolerance` is relative to the largest value. The default is a few float32 roundings."""
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def on(place, *tensors):
    return [None if tensor is None else tensor.to(place) for tensor in tensors]


def to_half(x):
    return x.to(torch.bfloat16 if device.current().target.has_bf16 else torch.float16).double()


def with_precision(name):
    return device.using(replace(device.current(), precision=name))


@triton.jit
def careless(x, out):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i, i < 2), i < 3)


def test_memory_that_is_masked_or_unwritten_is_poisoned(gpu):
    careless[(1,)](torch.ones(4, device=gpu), out := torch.empty(4, device=gpu))
    assert out[[0, 1, 3]].isnan().tolist() == [False, False, True]
    assert out[2].isnan() or not INTERPRETED


def gradients(function, inputs, d_outs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outs = function(*leaves)
    outs = outs if isinstance(outs, tuple) else (outs,)
    return *outs, *torch.autograd.grad(outs, leaves, [d.to(out) for d, out in zip(d_outs, outs, strict=True)])


def check_forward_backward(place, ours, theirs, inputs, d_outs):
    actual, expected = (
        gradients(ours, on(place, *inputs), d_outs),
        gradients(theirs, [x.double() for x in inputs], d_outs),
    )
    for got, wanted in zip(actual, expected, strict=True):
        close(got, wanted)


@pytest.mark.parametrize("width", [13, 577])
@pytest.mark.parametrize("terms", [1, 2])
def test_add_norm(gpu, width, terms):
    weight = torch.randn(width)
    check_forward_backward(
        gpu,
        lambda x, residual=None: ops.add_norm(x, residual, weight.to(gpu), 1e-2),
        lambda x, residual=None: reference.add_norm(x, residual, weight.double(), 1e-2),
        torch.randn(terms, 5, width),
        torch.randn(2, 5, width),
    )
    assert ops.add_norm(torch.full((1, width), 1e30, device=gpu), None, weight.to(gpu), 1e-5)[0].isnan().all()


def test_layer_norm(gpu):
    weight, bias = torch.randn(2, 77)
    check_forward_backward(
        gpu,
        lambda x, residual: ops.add_norm(x, residual, weight.to(gpu), 1e-2, bias.to(gpu)),
        lambda x, residual: reference.add_norm(x, residual, weight.double(), 1e-2, bias.double()),
        1 + torch.randn(2, 5, 77),
        torch.randn(2, 5, 77),
    )


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_each_activation(gpu, kind):
    ours, theirs = (partial(module.gated_act, kind=kind, alpha=1.702, limit=2.0) for module in (ops, reference))
    x = 3 * torch.randn(5, 74)
    if kind == "softcap":  # far enough for an exponential to overflow
        x[0, :2] = torch.tensor([300, -300])
    check_forward_backward(gpu, ours, theirs, [x], [torch.randn_like(theirs(x))])
    assert ours(torch.tensor([[torch.nan, 1, 1, torch.nan]], device=gpu))[0, [0, -1]].isnan().all()


@pytest.mark.parametrize("width", [1, 1100])
def test_gated_act(gpu, width):
    check_forward_backward(
        gpu, ops.gated_act, reference.gated_act, [4 * torch.randn(5, 2 * width)], [torch.randn(5, width)]
    )


@pytest.mark.parametrize(
    ("dim", "pairs", "key_heads", "scale"),
    [(2, 1, 2, 1.0), (80, 40, 2, 1.0), (128, 64, 2, 1.2), (80, 10, 4, 1.2), (192, 32, 0, 1.2), (12, 0, 2, 1.2)],
)
@pytest.mark.parametrize("normed", [False, True])
def test_rope(gpu, dim, pairs, key_heads, scale, normed):
    positions = torch.tensor([0, 77 + LONG_ROPE, 8191, 1_000_000]).int()
    frequencies = 1 / torch.tensor([[1e5], [1e3]]) ** (torch.arange(pairs) / pairs)
    norms, sizes = torch.randn(bool(key_heads) + 1 if normed else 0, dim), (14, key_heads, dim, 1e-6, scale)

    def apply(op, qkv, query_norm=None, key_norm=None):
        strided = qkv.repeat(1, 2)[:, : 18 * dim]
        return op(strided, *on(qkv.device, positions, frequencies), query_norm, key_norm, *sizes)

    qkv, d_out = torch.randn(2, 4, 18 * dim)
    check_forward_backward(gpu, partial(apply, ops.rope), partial(apply, reference.rope), [qkv, *norms], [d_out])


def test_rope_copies_further_columns_that_are_not_whole_heads(gpu):
    qkv, settings = torch.randn(2, 3 * 8 + 5), (torch.tensor([3, 9]).int(), torch.rand(1, 2), None, None)
    out = ops.rope(*on(gpu, qkv, *settings), 3, 0, 8, 1e-6).cpu()
    close(out[:, :24], reference.rope(qkv[:, :24].double(), *settings, 3, 0, 8, 1e-6))
    assert torch.equal(out[:, 24:], qkv[:, 24:])


def exact_activations(tokens, inputs):
    """Activations that round exactly: E4M3 values, with its largest among them, times a power of two per token."""
    x = (64 * torch.randn(tokens, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    x[:, 0] = 448
    return x * 2.0 ** torch.randint(-9, -4, (tokens, 1))


@pytest.mark.parametrize(("rows", "inputs"), SHAPES)
@pytest.mark.parametrize("name", FORMATS)
def test_linear_and_embed(gpu, name, rows, inputs):
    (matrix, values), outputs = random_matrix(name, rows, inputs), sum(rows)
    ids = torch.randperm(outputs).int()[:20]
    assert torch.equal(ops.embed(ids.to(gpu), matrix, name, outputs, inputs).cpu(), reference.embed(ids, values))
    # int8 times its scale is the one value that 16 bits cannot hold. FP8 tensor cores keep 13 bits of a span's sum.
    values, tolerance = (
        to_half(values) if name == "int8" else values,
        1e-3 if name.startswith("fp8") and gpu.type != "cpu" else 2e-5,
    )
    x, bias = exact_activations(MANY, inputs), torch.randn(outputs) if inputs > 1 else None
    expected = reference.linear(x.double(), values, None if bias is None else bias.double())
    for count in 3, MANY:
        close(ops.linear(x[:count].to(gpu), matrix, *on(gpu, bias), name, outputs), expected[:count], tolerance)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4"])
def test_every_four_bit_code_decodes_exactly(gpu, name):
    matrix, values = matrix_of_every_code(name)
    rows, inputs = values.shape
    assert torch.equal(ops.embed(torch.arange(rows).int().to(gpu), matrix, name, rows, inputs).cpu(), values)


@pytest.mark.parametrize("name", FORMATS)
def test_any_activations_are_within_their_rounding_and_batch_invariant(gpu, name):
    matrix, values = random_matrix(name, (70,), 1100)
    x, bias = torch.randn(MANY, 1100), torch.randn(70)
    x[:, 5] *= 50
    x[7], x[8, 900], x[9, 3] = 0, torch.nan, torch.inf
    together = ops.linear(x.to(gpu), matrix, bias.to(gpu), name, 70).cpu()
    assert not together[8:10].isfinite().any()
    # Each term is off by at most half a step of its operands, and evenly so: six standard deviations.
    deviation = (2**-4 if name.startswith("fp8") else 2**-11 if name == "f16" else 2**-7) * (
        x**2 @ values.T**2 / 3
    ).sqrt()
    finite = x.isfinite().all(1)
    assert ((together - reference.linear(x, values, bias)).abs() <= 6 * deviation)[finite].all()
    for some in slice(0, 1), slice(10, 30), slice(10, 50):  # in tiles of 16, 32 and 64 tokens
        assert torch.equal(ops.linear(x[some].to(gpu), matrix, bias.to(gpu), name, 70).cpu(), together[some])


@pytest.mark.parametrize("inputs", [200, 300])  # one span, and two
@pytest.mark.slow
def test_no_tile_of_the_table_changes_a_bit(gpu, monkeypatch, inputs):
    (matrix, _), (slots, _) = random_matrix("bf16", (150, 9), inputs), adapters(gpu, inputs)
    x, chosen, bias = on(gpu, torch.randn(MANY, inputs), torch.arange(MANY).int() // 30 - 1, torch.randn(159))
    outs = []
    for index, count in product(range(len(tiling.CANDIDATES["few"])), (40, MANY)):
        monkeypatch.setattr(tiling, "choose", lambda _, case, index=index: tiling.CANDIDATES[case][index])
        outs.append(ops.linear(x[:count], matrix, bias, "bf16", 159, slots.choose(chosen[:count]), range(1, 3))[:40])
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("tokens", [3, MANY])
def test_f16_weights_take_activations_outside_the_range_of_f16(gpu, tokens):
    matrix, values = random_matrix("f16", (33,), 150)
    x, sizes = exact_activations(tokens, 150), 2.0 ** torch.tensor([-60, 0, 60]).repeat(tokens)[:tokens, None]
    actual = ops.linear((x * sizes).to(gpu), matrix, None, "f16", 33).cpu() / sizes
    close(actual, reference.linear(x.double(), values, None), 2e-5)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("precision", ROUNDING)
def test_linear_backward(gpu, name, precision):
    inputs = 330 if name == "bf16" else 150  # several tiles, of which the last is not full
    matrix, values = random_matrix(name, (130, 7), inputs)
    d_out = torch.randn(5, 137) * 1e-9  # which float16 would round to nothing, unless it is scaled
    with with_precision(precision):
        actual = ops.linear_backward(d_out.to(gpu), matrix, name, inputs)
    close(actual, d_out.double() @ values.double(), 2 * ROUNDING[precision])


@pytest.mark.parametrize("name", ["bf16", "fp8", "nvfp4", "int4-actorder"])
def test_backward_matmuls_in_fp8(gpu, name):
    (matrix, values), d_out = random_matrix(name, (130, 7), 150), torch.randn(5, 137) * 1e-9
    # Each operand is off by up to 2^-4, and evenly so: six standard deviations of that.
    expected, deviation = (
        d_out.double() @ values.double(),
        2**-4 * (2 / 3 * d_out.double() ** 2 @ values.double() ** 2).sqrt(),
    )
    actual = [ops.linear_backward(d_out.to(gpu), matrix, name, 150, fp8=True), torch.zeros(5, 150, device=gpu)]
    dense._add_fp8_matmul(actual[1], *on(gpu, d_out, values.bfloat16()))  # as in full fine-tuning
    for each in actual:
        assert ((each.cpu() - expected).abs() <= 6 * deviation).all()
        assert (each.cpu() - expected).norm() < 2**-4 * expected.norm()


def adapters(place, inputs, rank=19):
    """Two adapters of different ranks, on a fused layer that follows another. The second adapts only "v"."""
    sizes = {"before": 5, "q": 150, "v": 9}
    projections = [Projection(name, inputs, size, 150 * (name == "v")) for name, size in sizes.items()]

    def pair(name, rank, scale):
        a, b = (np.float32(to_half(torch.randn(shape))) for shape in ((rank, inputs), (sizes[name], rank)))
        return Factors(a, b, scale)

    loras = [{"before": pair("before", 2, 1), "q": pair("q", rank, 0.5), "v": pair("v", 3, 2)}, {"v": pair("v", 1, 4)}]
    slots = LoraSlots(projections, torch.full((2, (rank + 11) * (inputs + 150)), torch.nan, device=place))
    for slot, lora in enumerate(loras):
        slots.load(slot, lora)
    return slots, loras


def low_rank(x, lora):
    terms = {
        name: reference.lora(x, *(torch.as_tensor(m).double() for m in (f.a, f.b)), f.scale) for name, f in lora.items()
    }
    return torch.cat([terms.get(name, x.new_zeros(len(x), size)) for name, size in (("q", 150), ("v", 9))], 1)


@pytest.mark.parametrize("inputs", [50, 700])
def test_each_token_gets_its_own_adapter(gpu, inputs):
    (matrix, _), (slots, loras) = random_matrix("nvfp4", (150, 9), inputs), adapters(gpu, inputs)
    x, chosen = to_half(torch.randn(MANY, inputs)).float(), torch.randint(-1, 2, (MANY,)).int()

    def forward(some, adapted=True):
        lora = (slots.choose(chosen[some].to(gpu)), range(1, 3)) if adapted else ()
        return ops.linear(x[some].to(gpu), matrix, None, "nvfp4", 159, *lora).cpu()

    together, base = forward(slice(None)), forward(slice(None), adapted=False)
    assert torch.equal(together[chosen < 0], base[chosen < 0])
    for slot, lora in enumerate(loras):  # only x A^T is rounded
        close((together - base)[chosen == slot], low_rank(x[chosen == slot].double(), lora), ROUNDING["bf16"])
    for some in slice(0, 1), slice(40, 58):
        assert torch.equal(forward(some), together[some])


def test_an_adapter_that_has_diverged_fails_only_its_own_tokens(gpu):
    (matrix, _), (slots, _) = random_matrix("bf16", (150, 9), 50), adapters(gpu, 50)
    x, chosen = on(gpu, torch.randn(3, 50), torch.tensor([-1, 0, 1]).int())
    before = ops.linear(x, matrix, None, "bf16", 159, slots.choose(chosen), range(1, 3))
    slots.factors[1, 50] = torch.inf  # the first value of its B
    after = ops.linear(x, matrix, None, "bf16", 159, slots.choose(chosen), range(1, 3))
    assert torch.equal(after[:2], before[:2])
    assert not after[2, 150].isfinite()


@pytest.mark.parametrize(
    ("tokens", "inputs", "rank", "precision", "format"),  # an f16 weight leaves the input in float32
    [
        (7, 600, 19, "tf32", "bf16"),
        (70, 70, 64, "tf32", "bf16"),
        (70, 70, 19, "bf16", "bf16"),
        (70, 70, 19, "bf16", "f16"),
    ],
)
def test_lora_backward(gpu, tokens, inputs, rank, precision, format):
    slots, (lora, _) = adapters(gpu, inputs, rank)
    x, d_out = torch.randn(tokens, inputs), torch.randn(tokens, 159)
    d_factors, d_x = torch.ones_like(slots.factors[0]), torch.ones(tokens, inputs, device=gpu)
    with with_precision(precision):
        sides = ops.round_once(d_out.to(gpu)), ops.round_once(x.to(gpu), format)
        ops.lora_backward(*sides, ops.Adapters(None, slots.factors, slots.host_entries), range(1, 3), d_factors, d_x)

    def terms(x, q_a, q_b, v_a, v_b):
        return low_rank(x, {"q": Factors(q_a, q_b, 0.5), "v": Factors(v_a, v_b, 2)})

    leaves = [x.double(), *(torch.tensor(m).double() for name in "qv" for m in (lora[name].a, lora[name].b))]
    found = LoraSlots.view(d_factors - 1, lora)
    actual = [d_x - 1, *(torch.tensor(m) for name in "qv" for m in (found[name].a, found[name].b))]
    for got, wanted in zip(actual, gradients(terms, leaves, [d_out])[1:], strict=True):
        close(got, wanted, 4 * ROUNDING[precision])
    assert not found["before"].a.any()


def attend(place, sequences, steps, heads, dim, kv_dtype, sinks=None):
    """Runs `steps`, each a list of (sequence, tokens), on shuffled blocks full of NaN. Returns each one's output."""
    width, (dtype, shape) = max(map(len, sequences)) // 32 + 1, ops.page(heads.kv, dim, kv_dtype, heads.latent)
    tables = torch.randperm(len(sequences) * width).view(-1, width).int().to(place)
    pages = torch.empty(tables.numel(), *shape, dtype=dtype, device=place)
    pages.view(torch.uint8).fill_(0xFF)
    outputs, done = [[] for _ in sequences], [0] * len(sequences)
    for step in steps:
        places = [(row, done[row] + i) for row, count in step for i in range(count)]
        rows, positions = on(place, *(torch.tensor(column).int() for column in zip(*places, strict=True)))
        qkv = torch.stack([sequences[row][position] for row, position in places]).to(place)
        out = ops.attention(qkv, pages, positions, rows, tables, heads, *on(place, sinks)).cpu()
        for (row, count), piece in zip(step, out.split([count for _, count in step]), strict=True):
            outputs[row].append(piece)
            done[row] += count
    return [torch.cat(pieces) for pieces in outputs]


def random_qkv(tokens, heads, dim):
    return torch.randn(tokens, (heads.queries + (2 - heads.latent) * heads.kv) * dim)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("heads", "dim", "has_sinks", "kv_dtype", "longest"),
    [
        (ops.Heads(6, 2), 12, False, "auto", 90),
        (ops.Heads(2, 1), 80, False, "fp8", 90),
        # In these, a split has a second tile.
        slow(ops.Heads(1, 1), 128, False, "auto", 600),
        slow(ops.Heads(7, 1), 64, False, "fp8", 600),
        slow(ops.Heads(71, 1), 256, False, "auto", 90),
        slow(ops.Heads(2, 1, softcap=1.5, latent=1), 264, True, "fp8", 90),
    ],
)
def test_attention(gpu, heads, dim, has_sinks, kv_dtype, longest):
    lengths, sinks = [longest, 5, 1], 2 * torch.randn(heads.queries) if has_sinks else None
    sequences, shape = [random_qkv(length, heads, dim) for length in lengths], (heads, dim, kv_dtype, sinks)
    whole = attend(gpu, sequences, [list(enumerate(lengths))], *shape)
    for qkv, out in zip(sequences, whole, strict=True):  # the queries and the weights are float16
        close(out, reference.attention(qkv.double(), heads, sinks, kv_dtype), 3 * ROUNDING["fp16"])
    steps = [[(1, 2), (0, longest - 23)], [(0, 21), (2, 1), (1, 2)], [(1, 1), (0, 1)], [(0, 1)]]
    assert all(map(torch.equal, attend(gpu, sequences, steps, *shape), whole))


@pytest.mark.parametrize(
    ("heads", "dim", "has_sinks", "kv_dtype"),
    [
        (ops.Heads(6, 2, window=20, softcap=1.5), 64, True, "auto"),
        (ops.Heads(2, 1, softcap=1.5, latent=1), 264, True, "fp8"),
        (ops.Heads(4, 2), 512, False, "auto"),
        slow(ops.Heads(20, 1, scale=0.07, latent=1), 576, False, "fp8"),
        slow(ops.Heads(128, 1, latent=1), 576, False, "auto"),
        slow(ops.Heads(132, 2, latent=1), 16, True, "auto"),
    ],
)
def test_attention_with_sinks_soft_caps_and_large_or_latent_heads(gpu, heads, dim, has_sinks, kv_dtype):
    qkv, sinks = random_qkv(MANY, heads, dim), 2 * torch.randn(heads.queries) if has_sinks else None
    (whole,) = attend(gpu, [qkv], [[(0, MANY)]], heads, dim, kv_dtype, sinks)
    close(whole, reference.attention(qkv.double(), heads, sinks, kv_dtype), 3 * ROUNDING["fp16"])
    assert torch.equal(attend(gpu, [qkv], [[(0, MANY - 2)], [(0, 2)]], heads, dim, kv_dtype, sinks)[0], whole)


@pytest.mark.parametrize(("window", "length"), [(20, 100), pytest.param(70, 700, marks=pytest.mark.slow)])
def test_a_sliding_window(gpu, window, length):
    qkv, shape = torch.randn(length, 3 * 16), (heads := ops.Heads(1, 1, window, 0.1), 16, "auto")
    (whole,) = attend(gpu, [qkv], [[(0, length)]], *shape)
    close(whole, reference.attention(qkv.double(), heads), 3 * ROUNDING["fp16"])
    assert torch.equal(attend(gpu, [qkv], [[(0, length - 9)], [(0, 8)], [(0, 1)]], *shape)[0], whole)


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("place", [3, 11, 19])
def test_a_nan_reaches_its_own_sequence_and_no_other(gpu, kv_dtype, place):
    sequences = [torch.randn(2, 24), torch.randn(2, 24)]
    sequences[0][1, place] = torch.nan
    poisoned, finite = attend(gpu, sequences, [[(0, 2), (1, 2)]], ops.Heads(1, 1), 8, kv_dtype)
    assert poisoned[1].isnan().any()
    assert finite.isfinite().all()


@pytest.mark.parametrize(
    ("heads", "dim", "has_sinks", "kv_dtype", "offset"),
    [
        (ops.Heads(6, 2, window=25), 12, False, "auto", 0),
        (ops.Heads(6, 2), 12, False, "fp8", 0),
        (ops.Heads(6, 2), 12, False, "auto", 30),
        (ops.Heads(2, 1, softcap=1.5), 12, True, "auto", 0),
        (ops.Heads(1, 1, latent=1), 264, True, "fp8", 0),
        slow(ops.Heads(6, 2, latent=1), 12, False, "auto", 0),
        slow(ops.Heads(4, 2, window=25, softcap=1.5), 512, True, "auto", 0),
        slow(ops.Heads(3, 1, scale=0.05, latent=1), 576, False, "auto", 0),
    ],
)
def test_attention_backward_over_a_tree_of_prefixes(gpu, heads, dim, has_sinks, kv_dtype, offset):
    packed = PackedTokens.of(
        [PackedSequence([0] * n, [n - 1], shared) for n, shared in [(91, 0), (80, 70), (30, 9), (4, 0), (50, 2)]]
    )
    tokens, first_key, first_value = len(packed.ids), heads.queries * dim, (heads.queries + heads.kv) * dim
    qkv, d_out = random_qkv(tokens, heads, dim), torch.randn(tokens, first_key) * 1e-9
    qkv[:, first_key:first_value:dim] += offset  # as a bias gives the keys
    sinks = 2 * torch.randn(heads.queries) if has_sinks else None

    def whole(qkv, sinks=None):
        return torch.cat(
            [reference.attention(qkv[path], heads, sinks, kv_dtype)[first:] for path, first in packed.paths]
        )

    out, expected, *expected_sinks = gradients(whole, [x.double() for x in (qkv, sinks) if x is not None], [d_out])
    inputs, tree = on(gpu, qkv, out.detach().float(), d_out), (packed.roots, packed.ends, packed.positions)
    d_sinks = torch.full((tokens, heads.queries), torch.nan, device=gpu) if has_sinks else None
    actual = ops.tree_attention_backward(*inputs, tree, heads, *on(gpu, sinks), kv_dtype, d_sinks)
    starts = [first_key] if heads.latent else [first_key, first_value]
    for got, wanted in zip(*(each.tensor_split(starts, 1) for each in (actual, expected)), strict=True):
        close(got, wanted, (4 + offset) * ROUNDING["fp16"])
    for wanted in expected_sinks:
        close(d_sinks.sum(0), wanted, 4 * ROUNDING["fp16"])


@pytest.mark.parametrize("vocab", [1, 13, 17000])
def test_cross_entropy(gpu, vocab):
    logits, labels, held = torch.randn(3, vocab) * 8, torch.randint(vocab, (3, 1)), torch.tensor([[1.0], [0], [1]])
    expected, actual = logits.double().log_softmax(-1), ops.log_softmax(logits.to(gpu))
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2e-7, atol=4e-6)
    d_logits = ops.label_gradients(actual, *on(gpu, labels, held)).cpu().double()
    torch.testing.assert_close(d_logits, (-expected.exp()).scatter_add(1, labels, held.double()), rtol=0, atol=4e-6)


def sample(place, logits, settings):
    return device.ops().sample(logits.to(place), torch.tensor(settings, dtype=torch.float64, device=place)).tolist()


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_largest_logit_with_gumbel_noise_is_taken(gpu, settings):
    logits, keys = torch.randn(9000) * 2, torch.randint(2**53, (6,)).tolist()
    logits[8500] = logits.max()  # in the second chunk
    logprobs = reference.token_probabilities(logits.double(), *settings).log()
    expected = [int((logprobs + reference.gumbel_noise(key, 9000)).argmax()) for key in keys]
    assert sample(gpu, logits.repeat(6, 1), [(*settings, key) for key in keys]) == expected


def test_extreme_settings_are_greedy(gpu):
    extremes = [(0, 0, 1, 0), (1e-40, 0, 1, 0), (1, 1, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)]
    logits, settings = torch.randn(10, 1000), [(*each, key) for each in extremes for key in (0, 2**53 - 1)]
    assert sample(gpu, logits, settings) == logits.argmax(-1).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_row_fails_alone_and_a_tie_goes_to_the_first(gpu, temperature):
    logits = torch.full((5, 9000), -torch.inf)
    logits[:4, 17] = logits[3, [16, 8192]] = 0
    logits[1, 8999], logits[2, 0] = torch.nan, torch.inf
    tied = int((logits[3] + temperature * reference.gumbel_noise(1, 9000)).argmax())
    assert sample(gpu, logits, [(temperature, 0, 1, 0, 1)] * 5) == [17, -1, -1, tied, -1]
