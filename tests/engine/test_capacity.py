import pytest

from ltserve.engine import capacity
from ltserve.engine.capacity import MIB, RUNTIME_BYTES
from ltserve.host import limits
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import EngineOptions
from tests.checkpoints import random_ids
from tests.harness import serving


@pytest.fixture
def native(tiny_package, monkeypatch):
    native = Package.open(tiny_package).native()
    monkeypatch.setattr(limits, "memory", lambda: native.weight_bytes + RUNTIME_BYTES + 200 * native.block_bytes)
    return native


def test_by_default_the_pool_takes_half_of_what_the_container_has_left(native):
    assert capacity.plan(EngineOptions(), native, 2048) == capacity.Capacity(limits.cores(), 100, 2048)
    assert capacity.plan(EngineOptions(max_num_seqs=1), native, 2048).blocks == 64


def test_a_context_that_memory_cannot_hold_is_lowered_aloud_unless_it_was_asked_for(native, caplog):
    assert capacity.plan(EngineOptions(), native, 8192).max_model_len == 3200
    assert "3200 tokens" in caplog.text
    with pytest.raises(LtserveError, match=r"give --memory \d+MiB or more, or lower --max-model-len"):
        capacity.plan(EngineOptions(max_model_len=8192), native, 8192)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (EngineOptions(memory=100 * MIB), "100MiB of memory is too little"),
        (EngineOptions(memory=9000 * MIB), "--memory is 9000MiB, and this container has"),
        (EngineOptions(max_model_len=2049), "--max-model-len is 2049, and the model's context is 2048"),
    ],
)
def test_impossible_sizes_are_refused(native, options, message):
    with pytest.raises(LtserveError, match=message):
        capacity.plan(options, native, 2048)


def test_the_worker_stays_within_its_weights_its_kv_and_the_runtime_allowance(smol_package):
    native = Package.open(smol_package).native()
    with serving(smol_package) as server:
        server.complete(random_ids(600), max_tokens=1, echo=True, logprobs=5)
        server.complete([[token] for token in range(100, 164)], max_tokens=2)
        with open(f"/proc/{server.worker().pid}/status") as status:  # noqa: PTH123
            peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    assert native.weight_bytes < peak <= native.weight_bytes + (19 + 64) * native.block_bytes + RUNTIME_BYTES
