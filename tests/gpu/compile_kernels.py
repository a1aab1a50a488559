"""Compiles each kernel with Llama 3 8B's shapes, without a GPU, and prints what it uses of one.

With several formats, it also compiles other architectures' options and largest shapes, which takes longer.

python -m tests.gpu.compile_kernels ARCH FORMAT...
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ltserve.kernels import device, ops, packing
from ltserve.kernels.activations import ACTIVATIONS
from ltserve.kernels.device import Device
from ltserve.kernels.recurrent import NO_STEP_LIMIT
from ltserve.kernels.triton import kv_cache, linear, norms, operands, sparse
from ltserve.kernels.triton import ops as triton_ops
from ltserve.kernels.triton.launch import half_dtype
from ltserve.spec.target import Target

HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB = 4096, 14336, 32, 8, 128, 128256
EXPERTS = 8
QKV = (HEADS + 2 * KV_HEADS) * DIM
OTHER_ATTENTION = [  # the heads, their size, and whether they have sinks
    (ops.Heads(64, 8, window=128, softcap=50.0), 64, True),  # gpt-oss, with Gemma 2's soft cap
    (ops.Heads(32, 4), 512, False),  # Gemma 4's global layers
    *((ops.Heads(count, 1, latent=1), 576, False) for count in (20, 64, 128)),  # GLM 4.7 Flash, Kimi K2, DeepSeek V3
]


def floats(*shape):
    return torch.empty(shape)


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def for_format(name):
    packed = torch.zeros(packing.packed_bytes(name, QKV, HIDDEN), dtype=torch.uint8)  # torch reads an order from it
    ops.embed(ints(7), packed, name, QKV, HIDDEN)
    for tokens in 7, 700:
        adapters = ops.Adapters(ints(tokens), floats(8, 1000), ints(8, 7, ops.LORA_WORDS))
        ops.linear(floats(tokens, HIDDEN), packed, floats(QKV), name, QKV, adapters, range(3))
        # As a fused graph calls it: with SwiGLU, and storing the next matmul's operand.
        operand, scales = triton_ops._round(floats(tokens, HIDDEN), name, HIDDEN)
        gate_up = operand, scales, packed, None, name, 2 * INNER, tokens == 7, floats(tokens, HIDDEN), *adapters, 0, 2
        linear.matmul(*gate_up, ACTIVATIONS.index("swiglu"), 1.0, 0.0, operands.operand_dtype(half_dtype()))
        kind, pieces = operands.operand_kind(name), floats(6, tokens, HIDDEN)
        norms.add_norm(pieces, floats(tokens, HIDDEN), floats(HIDDEN), 1e-5, None, kind, False)
    for fp8 in {False, device.current().target.has_fp8 and device.current().target.arch != "gfx942"}:
        ops.linear_backward(floats(700, QKV), packed, name, HIDDEN, fp8=fp8)
    experts, ours = torch.empty(EXPERTS * len(packed), dtype=torch.uint8), device.ops()
    for tokens in 7, 700:
        adapters = ints(tokens), floats(8, 1000), ints(8, 7, ops.LORA_WORDS), 3
        ours.lt_expert_linear(
            floats(tokens, HIDDEN), ints(tokens, 2), experts, name, QKV, HIDDEN, 0, EXPERTS, *adapters
        )
    ours.expert_linear_backward(floats(700, 2 * QKV), ints(700, 2), experts, name, HIDDEN, 0, EXPERTS)


def attention_forward(heads, dim, kv_dtype, tokens, sinks=None):
    dtype, shape = ops.page(heads.kv, dim, kv_dtype, heads.latent)
    qkv, pages = floats(tokens, (heads.queries + shape[1] * heads.kv) * dim), torch.empty(3, *shape, dtype=dtype)
    return qkv, ops.attention(qkv, pages, ints(tokens), ints(tokens), ints(3, 5), heads, sinks)


def attention_backward(qkv, out, heads, sinks=None):
    ops.tree_attention_backward(qkv, out, out, [ints(len(qkv))] * 3, heads, sinks, "auto")


def for_cache(kv_dtype):
    for tokens, window in (7, 0), (700, 0), (7, 100):
        attention_forward(ops.Heads(HEADS, KV_HEADS, window), DIM, kv_dtype, tokens)
    dtype, shape = ops.page(KV_HEADS, DIM, kv_dtype)
    paging = torch.empty(3, *shape, dtype=dtype), ints(7), ints(7), ints(3, 5)
    rope = ints(7), floats(1, DIM // 2), floats(DIM), floats(DIM), 1e-5, 1.0
    kv_cache.write_kv(floats(4, 7, QKV), *paging, HEADS, KV_HEADS, DIM, *rope)


def other_architectures(kv_dtypes):
    for heads, dim, has_sinks in OTHER_ATTENTION:
        sinks = floats(heads.queries) if has_sinks else None
        for kv_dtype, tokens in product(kv_dtypes, (7, 700)):
            qkv, out = attention_forward(heads, dim, kv_dtype, tokens, sinks)
        attention_backward(qkv, out, heads, sinks)
    for dim, pairs, key_heads, norm in (512, 64, 4, floats(512)), (192, 32, 0, floats(192)), (576, 32, 1, None):
        qkv, weights = floats(7, (HEADS + 2 * key_heads) * dim), (norm, norm if key_heads else None)
        settings = ints(7), floats(2, pairs), *weights, HEADS, key_heads, dim, 1e-5, 1.2
        device.ops().rope_backward(qkv, ops.rope(qkv, *settings), *settings)
    for experts, normalize, groups in (384, False, (1, 1)), (256, True, (8, 4)):
        ops.route(floats(7, experts), ops.Routing(8, normalize, floats(experts), *groups, scale=2.5))


def for_blocks(side, dtype):
    blocks, dense = torch.empty(5, side, side, dtype=dtype), torch.empty(1024, 1024, dtype=dtype)
    for ours, theirs in (blocks, dense), (blocks.mT, dense.T):
        sparse.dsd(ours, ints(9), ints(5), ints(5), theirs, theirs)
        sparse.sdd(dense, theirs, ints(5), ints(5), blocks)


def other_kernels():
    x, qkv, norm, logits = floats(7, HIDDEN), floats(7, QKV), floats(DIM), floats(7, VOCAB)
    ours, rope_settings = device.ops(), (ints(7), floats(1, DIM // 2), norm, norm, HEADS, KV_HEADS, DIM, 1e-5, 1.0)
    ops.add_norm(x, x, floats(HIDDEN), 1e-5)
    ops.add_norm(x, x, floats(HIDDEN), 1e-5, floats(HIDDEN))
    for centered in False, True:
        ours.add_norm_backward(x, x, x, floats(HIDDEN), 1e-5, centered)
    for number, kind in enumerate(ACTIVATIONS):
        ours.gated_act_backward(x, ops.gated_act(x, kind, 1.702, 7.0), number, 1.702, 7.0)
    ours.rope_backward(qkv, ops.rope(qkv, *rope_settings), *rope_settings)
    for window in 0, 100:
        attention_backward(qkv, x, ops.Heads(HEADS, KV_HEADS, window))
    ops.label_gradients(ops.log_softmax(logits), ints(7, 1).long(), floats(7, 1))
    ours.sample(logits, floats(7, 5).double())
    weights, chosen = ops.route(floats(7, EXPERTS), ops.Routing(2))
    ours.lt_combine(floats(7, 2 * HIDDEN), weights)
    factors, entries = floats(1, EXPERTS * 8 * (HIDDEN + QKV)), torch.tensor([[[0, 8, 0, QKV, 0]]]).int()
    for rank in 8, 64:
        dense = torch.tensor([[[0, rank, 0, QKV, 0]]]).int()
        ours.lora_backward(ops.round_once(qkv), ops.round_once(x), factors, dense, 0, 1, factors[0], x)
    ours.lora_backward(ops.round_once(qkv), x, factors, dense, 0, 1, factors[0], x)  # as with dropout
    d_out, d_x = floats(7, 2 * QKV), floats(7, 2 * HIDDEN)
    ours.expert_lora_backward(d_out, x, chosen, HIDDEN, 0, EXPERTS, factors, entries, 0, factors[0], d_x)


def recurrent_kernels():
    """With the shapes of Qwen3.5-27B and Nemotron 3."""
    ours, keys, heads, segments = device.ops(), floats(7, 16 * DIM), floats(7, 48), ints(2, 3)
    for bias in None, floats(HIDDEN):
        x, conv = floats(7, HIDDEN), (floats(HIDDEN, 1, 4), bias, bias is None)
        ours.lt_conv(x, *conv, floats(3, 256, 3, 128), ints(7), ints(7), ints(2, 52), ints(7), 48)
        ours.conv_backward(x, x, ints(7), *conv)
        ours.lt_gated_norm(x, x, floats(DIM if bias is None else HIDDEN), DIM, 1e-5, bias is not None)
    for delta, dim in (True, DIM), (False, 64):
        weights = floats(48), floats(48), None if delta else floats(48), 16, 0.0, NO_STEP_LIMIT
        slots = floats(3, 24, DIM, 32), ints(7), ints(7), ints(2, 52), ints(7), 64
        values = ours.lt_scan(keys, keys, floats(7, 48 * dim), heads, heads if delta else None, *weights, *slots)
        by_group, by_head = keys.view(7, 16, DIM), values.view(7, 48, dim)
        ours.scan_backward(by_group, by_group, by_head, heads, heads, delta, by_head, segments, 0, 8, by_head)


def machine_code(binary):
    """The registers of a thread, the bytes that it keeps in memory for want of more."""
    if "amdgcn" in binary.asm:
        return {"spilled": int(re.search(r"private_segment_fixed_size:? (\d+)", binary.asm["amdgcn"])[1])}
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled": spilled}


def main(arch, *formats):
    gpu = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    run, built = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        built[binary.hash] = binary

    triton.JITFunction.run = compile_only
    with device.using(Device(Target(arch))):
        for name in formats:
            for_format(name)
        kv_dtypes = ["auto", "fp8"] if "fp8" in formats else ["auto"]
        for kv_dtype in kv_dtypes:
            for_cache(kv_dtype)
        if len(formats) > 1:
            other_architectures(kv_dtypes)
        for side, dtype in (128, torch.float16), (16, torch.float32):
            for_blocks(side, dtype)
        other_kernels()
        recurrent_kernels()
    if Target(arch).has_bf16:
        with device.using(Device(Target(arch), precision="tf32")):
            for_format(formats[0])
            other_kernels()
    for binary in built.values():
        code = binary.asm.get("ptx") or binary.asm["amdgcn"]
        mma = {
            word.strip(";") for word in code.split() if word.startswith(("wgmma.mma", "mma.", "tcgen05.mma", "v_mfma"))
        }
        use = {"shared": binary.metadata.shared, "mma": sorted(mma), **machine_code(binary)}
        constants = {binary.src.fn.arg_names[at[0]]: value for at, value in binary.src.constants.items()}
        print(json.dumps({"name": binary.name, **use, "constants": constants}, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
