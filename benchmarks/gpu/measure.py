"""The parts of `check` that make or measure something. Each prints its figures as it gets them."""

import json
import math
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton.testing

from benchmarks.gpu.kernels import matmuls, matrices, other_ops
from benchmarks.gpu.tiles import tune
from benchmarks.sparse import SPARSITIES, by_sparsity, six_matmuls
from ltserve.host import accelerators
from ltserve.kernels import build, device, library
from ltserve.kernels.device import Device
from ltserve.kernels.triton import tiling
from ltserve.package.reader import Package
from ltserve.worker.weights import packed_bytes
from tests.checkpoints import served_logprobs
from tests.gpu import journey, models
from tests.harness import compile_package, serving

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
GPU = DEVICE == "cuda"
CONFIG, MODEL = models.LLAMA_3_8B if GPU else models.TINY, FOLDER / "model"
PROMPT, DECODED, EXAMPLE = (2048, 128, 512) if GPU else (256, 64, 64)  # tokens
BATCH, EXAMPLES, STEPS, RANK = 64, 8, 4, 8
# Tokens, hidden size, expert size and number of experts, as in MegaBlocks' benchmark.
EXPERT_LAYERS = [(65536, 512, 2048, 64), (32768, 768, 3072, 64), (8192, 1024, 4096, 64), (8192, 4096, 16384, 4)]


def say(figures: dict[str, Any]) -> None:
    print("figures", json.dumps(figures), flush=True)


def tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(CONFIG["vocab_size"] - 1), k=count)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The seconds for one call: the median of three rounds, after one that warms up."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(DEVICE).synchronize()
        times.append((time.perf_counter() - began) / repeats)
    return statistics.median(times[1:])


def decode_rate(generate: Callable[[int], object]) -> float:
    return DECODED / (seconds(lambda: generate(1 + DECODED)) - seconds(lambda: generate(1)))


def checkpoint() -> None:
    if not (MODEL / "tokenizer_config.json").exists():  # which is written last
        shutil.rmtree(MODEL, ignore_errors=True)
        models.make_llama(MODEL, CONFIG, DEVICE)


def compile(quant: str) -> None:
    compile_package(MODEL, FOLDER / f"{quant}.pt2", "--quant", quant, "--device", DEVICE, timeout=3600)


def roofs() -> None:
    """Measures the roofline: the copy bandwidth, and the library's FLOP/s."""
    say({"machine": f"{torch.cuda.get_device_name() if GPU else 'the CPU'}, torch {torch.__version__}"})
    side, halves = 8192 if GPU else 512, {"dtype": torch.bfloat16, "device": DEVICE}
    source, copy, square = *torch.ones(2, 16 * side * side, **halves), torch.randn(side, side, **halves)
    say({"copy bytes/s": 2 * source.nbytes / seconds(lambda: copy.copy_(source), 10)})  # read, and written
    say({"matmul FLOP/s": 2 * side**3 / seconds(lambda: square @ square, 10)})


def microseconds(work: Callable[[], object]) -> float:
    """On a GPU they come from its own clock, and leave out Python's time for a launch."""
    return 1e3 * triton.testing.do_bench(work, 5, 25, return_mode="median") if GPU else 1e6 * seconds(work, 10)


def tiles(*warm_up: str) -> None:
    """Tunes the table of tiles. A `warm_up` names one format, and only fills Triton's cache."""
    with device.using(Device.open(target := accelerators.choose("cuda", None)[0])):
        counts = [1, BATCH, PROMPT] if GPU else [1, BATCH + 1]
        for name in warm_up[1:] or ["bf16", "nvfp4", *["fp8"] * target.has_fp8]:
            chosen = tune(CONFIG, name, counts, microseconds if GPU and not warm_up else lambda _: 0)
            say({} if warm_up else {f"tile for {key}": tile for key, tile in chosen.items()})
        if GPU and not warm_up:
            tiling.save(target)


def kernels() -> None:
    if not GPU:
        library.load(build.library(), torch.get_num_threads())
    with device.using(Device.open(target := accelerators.choose(DEVICE, None)[0])):
        formats = ["bf16", "nvfp4", *["fp8"] * target.has_fp8]
        for title, count in ("one token", 1), ("a batch", BATCH), ("a prompt", PROMPT):
            totals = Counter[str]()
            for matrix, shape in matrices(CONFIG).items():
                for name, work in matmuls(shape, formats, count, DEVICE):
                    totals[name] += (took := microseconds(work))
                    say({f"{matrix} in {name} on {title}, µs": took})
            say({f"matmuls on {title}, of the library's": totals["library"] / totals["bf16"]})
            for name, work in other_ops(CONFIG, count, count <= BATCH, DEVICE):
                say({f"{name} on {title}, µs": microseconds(work)})


def sparse() -> None:
    shares = []
    for layer in EXPERT_LAYERS if GPU else [(256, 64, 128, 2)]:
        rows = list(six_matmuls(layer, DEVICE, 128, 3))
        say({f"sparse {name} at {layer}, of bmm": theirs / ours for name, ours, theirs in rows})
        shares.append(sum(row[2] for row in rows) / sum(row[1] for row in rows))
    say({"slowest sparse layer, of bmm": min(shares)})
    for name, times in by_sparsity(8192 if GPU else 256, DEVICE, 128, 3):
        say({f"{name}'s time at sparsity {SPARSITIES[i]}, of that at 0": times[i] / times[0] for i in (1, 2, 3)})


def serve(quant: str) -> None:
    (rank,) = Package.open(path := FOLDER / f"{quant}.pt2").native().ranks
    matrices = {spec.parts[0].name: spec for spec in rank.weights if spec.layout == "packed"}
    with device.using(Device(Package.open(path).manifest.target)):
        read = rank.weight_bytes - packed_bytes(matrices["model.embed_tokens.weight"])  # a token reads only one row
    parameters = sum(
        math.prod(part.shape) for name, spec in matrices.items() if ".layers." in name for part in spec.parts
    )
    began, seeds = time.perf_counter(), iter(range(1, 100))
    with tempfile.TemporaryDirectory() as data, serving(path, "--data-dir", data, "--speculate", "off") as server:
        say({f"{quant} seconds to start": time.perf_counter() - began})
        rate = decode_rate(
            lambda count: server.complete(tokens(16, 0), max_tokens=count, temperature=0, ignore_eos=True)
        )
        say({f"{quant} tokens/s": rate, f"{quant} bytes/s": rate * read})
        prompts = [tokens(16, -seed) for seed in range(BATCH)]
        batched = decode_rate(lambda count: server.complete(prompts, max_tokens=count, temperature=0, ignore_eos=True))
        say({f"{quant} tokens/s at batch {BATCH}": BATCH * batched})
        prefill = seconds(lambda: server.complete(tokens(PROMPT, next(seeds)), max_tokens=1))  # never from the cache
        say({f"{quant} prefill FLOP/s": 2 * parameters * PROMPT / prefill})
        (ledger,) = server.http.get("/profile").json()["models"][0]["ledgers"]
        say({f"{quant} unaccounted": abs(ledger["held"]["unaccounted"]) / ledger["system"]})
        if quant == "bf16":
            say({"bf16 logprobs": served_logprobs(server, tokens(EXAMPLE, 0)).tolist()})
            texts = ("".join(random.Random(i).choices("abcdefgh", k=EXAMPLE - 2)) for i in range(EXAMPLES))
            lines = [{"prompt": str(i), "completion": text} for i, text in enumerate(texts)]
            _, steps = journey.tune(server, lines, n_epochs=STEPS, rank=RANK, learning_rate=1e-3)
            say({"first loss": steps[0]["train_loss"], "last loss": steps[-1]["train_loss"]})
            say({"training tokens/s": statistics.median(step["tokens"] / step["seconds"] for step in steps[1:])})


def _reference() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, device_map=DEVICE)


@torch.no_grad()
def transformers(warm_up: str = "") -> None:
    """Measures compiled transformers. A `warm_up` run only fills Inductor's cache."""
    from transformers import CompileConfig

    model, ids, compiling = (
        _reference(),
        torch.tensor([tokens(EXAMPLE, 0)], device=DEVICE),
        CompileConfig(fullgraph=True),
    )
    compiling._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": compiling, "do_sample": False, "pad_token_id": 0}
    rate = decode_rate(lambda count: model.generate(ids[:, :16], min_new_tokens=count, max_new_tokens=count, **options))
    assert hasattr(model, "_compiled_call"), "transformers did not compile"
    if not warm_up:
        logprobs = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])
        say({"transformers tokens/s": rate, "transformers logprobs": logprobs[:, 0].tolist()})


def peft() -> None:
    """Measures PEFT in bfloat16 under autocast, with float32 adapters, a fused optimizer, and no recomputation."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_reference(), LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    ids = torch.tensor([tokens(EXAMPLE, i) for i in range(EXAMPLES)], device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    say({"peft tokens/s": ids.numel() / seconds(step)})


PARTS = checkpoint, compile, roofs, tiles, kernels, sparse, serve, transformers, peft
{part.__name__: part for part in PARTS}[sys.argv[3]](*sys.argv[4:])
