"""`lt-profile MODEL`."""

import json

import pytest
import safetensors.torch
import transformers
from msgspec.structs import replace

from ltserve.compile import outline
from ltserve.package.reader import Package
from ltserve.profiling import capacity
from ltserve.profiling.advice import advise
from ltserve.profiling.forecast import Workload, forecast
from ltserve.profiling.shape import ModelShape
from ltserve.spec.layout import DataParallelism
from ltserve.spec.options import BuildSpec, EngineOptions
from tests.checkpoints import VARIETIES, make_checkpoint, random_ids, tiny_config
from tests.eager import logprobs, merged_model
from tests.harness import SMOL, compile_package, refusal, run

GIB = 1 << 30
HIDDEN, INNER, LAYERS, KV, VOCAB = 8192, 28672, 80, 8 * 128, 128256
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": VOCAB,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
IN_BLOCKS = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV + 3 * INNER)


def config_only(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA_70B | changes), encoding="utf-8-sig")
    return folder


def profile(*arguments, status=0):
    done = run("lt-profile", *arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def test_the_plan_for_70b_on_four_gpus_matches_the_arithmetic(tmp_path):
    options = "--device", "cuda", "--tp", 4, "--memory", "80GiB", "--max-model-len", 8192, "--max-num-seqs", 32
    plan = profile(config_only(tmp_path), *options, "--max-adapters", 0)["plan"]
    weights = 2 * (IN_BLOCKS + 2 * VOCAB * HIDDEN) // 4 + 4 * HIDDEN * (2 * LAYERS + 1)  # norms are whole, in float32
    token = LAYERS * 2 * KV * 2 // 4
    assert list(plan["processes"]) == [f"rank {rank}" for rank in range(4)]
    for held in plan["processes"].values():
        assert held["weights"] == weights + 64 * 4  # and the rotary frequencies
        assert held["kv_in_use"] == 32 * 8192 * token == 20 * GIB
        assert sum(held.values()) == plan["peak"]
    assert plan["fault"] is None
    # Three slices of logits, of half a GiB each, seven copies of 2,048 hidden states, and a sixteenth for gaps.
    # CUDA graphs keep as many states for 256 tokens, and a block's inputs and outputs with their 16-bit copies.
    block = 4 * HIDDEN + (2 * HIDDEN + 2 * KV + 3 * 28672) // 4
    captured = 256 * (7 * 4 * HIDDEN + 6 * block)
    assert held["activations"] == pytest.approx((3 * GIB / 2 + 7 * 2048 * 4 * HIDDEN + captured) * 17 / 16, rel=0.01)
    left = 79 * GIB - weights - held["activations"]
    assert (left - 0.1 * GIB) / token < plan["kv_tokens"] < left / token


@pytest.mark.parametrize(("device", "each"), [("cpu", GIB), ("cuda", 2 * GIB)])
def test_train_memory_is_shared_alike_by_a_servers_workers_and_by_ranks(tmp_path, device, each):
    shape = outline.shape_of(BuildSpec(str(config_only(tmp_path, num_hidden_layers=2)), tp=2, device=device))
    options = EngineOptions(memory=80 * GIB, train_memory=2 * GIB)
    assert capacity.plan(options, shape).train_bytes == each
    assert capacity.distributed_train_bytes(shape, DataParallelism(), 2, options, full=False) == each


def test_an_fp8_cache_is_not_advised_for_keys_that_it_would_ruin(kernels, tmp_path):
    def loss(folder):
        exact, rounded = (logprobs(merged_model(folder, kv_dtype=kind), random_ids(100)) for kind in ("auto", "fp8"))
        return (exact - rounded).abs().mean()

    path = make_checkpoint(tmp_path / "tiny", "qwen2") / "model.safetensors"
    usual, tensors = loss(path.parent), safetensors.torch.load(path.read_bytes())
    tensors["model.layers.0.self_attn.k_proj.bias"][7::8] = 100  # in the pair that RoPE turns most slowly
    safetensors.torch.save_file(tensors, path)
    assert loss(path.parent) > 4 * usual

    spec = BuildSpec(str(config_only(tmp_path, num_hidden_layers=8, model_type="qwen2")), tp=1, device="cuda")
    options, work = EngineOptions(memory=25 * GIB, train_memory=0), Workload(32, 8192, 0, None, 8)
    advice = dict(advise(spec, outline.shape_of(spec), options, work, lambda specs: [*map(outline.shape_of, specs)]))
    assert "--quant int8" in advice
    assert "--kv-dtype" not in str(advice)


def test_what_does_not_fit_gets_advice_that_does(tmp_path):
    spec = BuildSpec(str(config_only(tmp_path, num_hidden_layers=8)), tp=1, device="cuda")
    options = EngineOptions(memory=25 * GIB, train_memory=0)
    work = Workload(32, 8192, 0, None, 8)

    def fault(spec=spec, options=options, **changes):
        return forecast(outline.shape_of(spec), options, replace(work, **changes)).fault

    assert "of the 32 requests" in fault()
    advice = advise(spec, outline.shape_of(spec), options, work, lambda specs: list(map(outline.shape_of, specs)))
    peaks = dict(advice)
    assert peaks["--quant int8"] == forecast(outline.shape_of(replace(spec, quant="int8")), options, work).peak
    given = dict(each.split() for each in peaks if each != "--quant nvfp4")
    assert list(given) == ["--kv-dtype", "--quant", "--max-num-seqs", "--max-model-len", "--tp", "--memory"]
    assert not any(fault(replace(spec, **change)) for change in ({"kv_dtype": "fp8"}, {"quant": "int8"}, {"tp": 2}))
    for flag, field in ("--max-num-seqs", "sequences"), ("--max-model-len", "tokens"):
        assert not fault(**{field: int(given[flag])})
        assert fault(**{field: int(given[flag]) + 1})
    enough = int(given["--memory"].removesuffix("MiB")) << 20
    assert not fault(options=replace(options, memory=enough))
    assert fault(options=EngineOptions(memory=enough - (1 << 20)))


def test_int8_and_a_shorter_context_are_advised_together_if_neither_is_enough(tmp_path):
    spec, options = BuildSpec(str(config_only(tmp_path, num_hidden_layers=8))), EngineOptions(memory=11 * GIB)
    work = Workload(8, 8192, 0, None, 8)
    advice = advise(spec, outline.shape_of(spec), options, work, lambda specs: [*map(outline.shape_of, specs)])
    (tokens,) = (int(flags.split()[-1]) for flags, _ in advice if flags.startswith("--quant int8 --max-model-len"))
    int8 = outline.shape_of(replace(spec, quant="int8"))
    assert [not forecast(int8, options, replace(work, tokens=tokens + more)).fault for more in (0, 1)] == [True, False]


def test_a_ready_made_checkpoint_is_planned_in_its_own_format(tmp_path):
    recipe = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    shape = outline.shape_of(BuildSpec(str(config_only(tmp_path, quantization_config=recipe))))
    assert shape.quant == "fp8-block"
    assert shape.ranks[0].weight_bytes == pytest.approx(IN_BLOCKS + 4 * VOCAB * HIDDEN, rel=0.002)


@pytest.mark.parametrize("kind", VARIETIES)
def test_every_architecture_is_planned_from_its_config_alone(tmp_path, kind):
    (config := tiny_config(kind, **VARIETIES[kind])).save_pretrained(tmp_path)
    assert outline.shape_of(BuildSpec(str(tmp_path))).ranks[0].layers == config.get_text_config().num_hidden_layers


def test_a_config_gives_the_shape_of_its_package(tiny_folder, grid_package):
    package = Package.open(grid_package)
    planned, built = (
        outline.shape_of(BuildSpec(str(tiny_folder), tp=2, pp=2)),
        ModelShape.of(package.manifest, package.native()),
    )
    assert replace(planned, ranks=[replace(each, exchanges=None) for each in planned.ranks]) == built


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_a_slot_is_little_larger_than_the_recurrent_state_in_it(tmp_path, tp):
    transformers.Qwen3_5TextConfig().save_pretrained(tmp_path)  # four KV heads
    shape = outline.shape_of(BuildSpec(str(tmp_path), tp=tp))
    state = 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert state <= shape.slot_blocks * sum(rank.block_bytes for rank in shape.ranks) < 1.1 * state


def test_a_hub_model_is_planned_without_its_weights(tmp_path):
    done = run("lt-profile", SMOL, "--memory", "500MiB", env={"HF_HUB_CACHE": str(tmp_path)})
    assert done.returncode == 1, done.stderr
    assert "It does not fit: 500MiB of memory is too little for weights 257MiB" in done.stdout
    assert "cheapest first:\n  --memory " in done.stdout
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trace", "t.json"], "nothing to trace"),
        (["--html", "no/such/folder/r.html"], "its folder does not exist"),
        (["--measure", "--device", "cuda"], "--device cuda needs a GPU"),
        (["--train-tokens", "64", "--max-adapters", "0"], "raise --max-adapters"),
        (["--train-tokens", "4096"], "the context is 2048"),
        (["--train-tokens", "64", "--rank", "129"], "over the 128 that fit"),
    ],
)
def test_bad_options_are_named(tiny_package, arguments, message):
    assert message in refusal("lt-profile", tiny_package, *arguments)


def check(report):
    measured = report["measured"]
    assert report["plan"]["peak"] == pytest.approx(measured["peak"], rel=0.1)
    assert (
        sum(abs(process["held"]["unaccounted"]) for process in measured["processes"].values()) < 0.05 * measured["peak"]
    )


@pytest.mark.slow
def test_measured_memory_matches_the_plan(smol_package, tmp_path):
    workload = "--max-model-len", 300, "--max-num-seqs", 2, "--max-adapters", 2, "--train-tokens", 64
    report = profile(smol_package, "--measure", *workload, "--trace", tmp_path / "trace.json")
    check(report)
    planned, worker = report["plan"]["processes"]["rank 0"], report["measured"]["processes"]["rank 0"]
    for purpose in "weights", "gradients", "optimizer", "adapters":
        assert worker["peaks"][purpose] == pytest.approx(planned[purpose], rel=0.05)
    assert worker["peaks"]["activations"] == pytest.approx(planned["activations"], rel=0.2)
    assert max(worker["kernel_seconds"], key=worker["kernel_seconds"].get) == "linear"
    peaks = [worker["layer_peaks"][name] for name in ("model.layers.3", "model.layers.20", "head")]
    assert peaks == sorted(set(peaks))  # each block of a training pass adds what it keeps
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "C", "X"}
    assert any((event["name"], event.get("cat")) == ("attention_backward", "model.layers.7") for event in events)


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("quant", ["bf16", "nvfp4"])
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_plan_holds_for_each_model_format_and_layout(tmp_path, size, quant, tp):
    package = compile_package(SMOL.replace("135M", size), tmp_path / "model.pt2", "--quant", quant, "--tp", tp)
    for job in (), ("--train-tokens", 128):
        check(profile(package, "--measure", "--max-model-len", 1024, "--max-num-seqs", 4, *job))
    package.unlink()
