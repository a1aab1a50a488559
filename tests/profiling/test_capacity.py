import pytest
from ltserve.engine.capacity import MIB, RUNTIME_BYTES
from msgspec.structs import replace

from ltserve.engine import capacity
from ltserve.host import limits
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import EngineOptions
from tests.checkpoints import random_ids
from tests.harness import serving


@pytest.fixture
def plan(tiny_package, monkeypatch):
    """In a container with room for 200 blocks."""
    package = Package.open(tiny_package)
    native = package.native()
    monkeypatch.setattr(limits, "memory", lambda: native.weight_bytes + RUNTIME_BYTES + 200 * native.block_bytes)
    return lambda options, context=2048: capacity.plan(
        options, native, replace(package.manifest, context_length=context)
    )


def test_by_default_the_pool_takes_half_of_what_the_container_has_left(plan):
    sizes = plan(EngineOptions(max_adapters=0))
    assert (sizes.threads, sizes.blocks, sizes.max_model_len) == (limits.cores(), 100, 2048)
    assert plan(EngineOptions(max_num_seqs=1)).blocks == 64


def test_a_context_that_memory_cannot_hold_is_lowered_aloud_unless_it_was_asked_for(plan, caplog):
    assert plan(EngineOptions(), 8192).max_model_len == 3200
    assert "3200 tokens" in caplog.text
    with pytest.raises(LtserveError, match=r"give --memory \d+MiB or more, or lower --max-model-len"):
        plan(EngineOptions(max_model_len=8192), 8192)


@pytest.mark.parametrize("train_memory", [None, 100 * MIB])
def test_adapters_and_training_come_out_of_the_given_memory(tiny_package, train_memory):
    package = Package.open(tiny_package)
    native = package.native()
    sizes = capacity.plan(EngineOptions(memory=600 * MIB, train_memory=train_memory), native, package.manifest)
    assert sizes.adapter_slots == 8
    assert sizes.train_bytes == train_memory or 40 * MIB < sizes.train_bytes < 50 * MIB
    taken = sizes.blocks * native.block_bytes + 4 * 8 * sizes.slot_floats + sizes.train_bytes
    assert 0 <= 600 * MIB - native.weight_bytes - RUNTIME_BYTES - taken < native.block_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (EngineOptions(memory=100 * MIB), "100MiB of memory is too little"),
        (EngineOptions(memory=9000 * MIB), "--memory is 9000MiB, and this container has"),
        (EngineOptions(max_model_len=2049), "--max-model-len is 2049, and the model's context is 2048"),
        (EngineOptions(train_memory=9000 * MIB), "--train-memory is 9000MiB, and the weights and the runtime leave"),
    ],
)
def test_impossible_sizes_are_refused(plan, options, message):
    with pytest.raises(LtserveError, match=message):
        plan(options)


def test_the_worker_stays_within_its_weights_its_kv_and_the_runtime_allowance(smol_package):
    native = Package.open(smol_package).native()
    with serving(smol_package) as server:
        server.complete(random_ids(600), max_tokens=1, echo=True, logprobs=5)
        server.complete([[token] for token in range(100, 164)], max_tokens=2)
        with open(f"/proc/{server.worker().pid}/status") as status:  # noqa: PTH123
            peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    assert native.weight_bytes < peak <= native.weight_bytes + (19 + 64) * native.block_bytes + RUNTIME_BYTES
