"""Sharded = single, on one host and on several; and a crashed rank causes only a pause."""

import random
import time
from pathlib import Path

import psutil
import pytest

from ltserve.executor.supervisor import KILL_SECONDS
from ltserve.host.ports import free_port
from ltserve.package.reader import Package
from tests.adapters import chats, download, finish, latest_step, make_adapter, start_job
from tests.checkpoints import make_checkpoint, random_ids, served_logprobs
from tests.compile.test_programs import OWN_ARCHITECTURE, write
from tests.conftest import ROOT
from tests.harness import SMOL, compile_package, refusal, run, serving, wait_until
from tests.parallel.ranks import cluster, host_environment, same_gradients, same_logprobs, streams


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    return make_adapter(tiny_folder, tmp_path_factory.mktemp("adapter"), rank_pattern={"v_proj": 3})


@pytest.fixture(scope="module")
def single(tiny_package, adapter):
    with serving(tiny_package, "--adapter", f"a={adapter}") as server:
        yield server


@pytest.fixture(scope="module")
def grid(grid_package, adapter):
    with serving(grid_package, "--adapter", f"a={adapter}", "--speculate", "ngram") as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(grid):
    return streams(grid, model="a")


def test_a_grid_of_ranks_agrees_with_one(grid, single):
    assert len(grid.workers()) == 4
    same_logprobs(grid, single)
    same_logprobs(grid, single, "a")


def test_batching_the_prefix_cache_and_speculation_change_no_bit(grid, undisturbed):
    reply = grid.complete(random_ids(68, 7), model="a", max_tokens=150, seed=7, ignore_eos=True, logprobs=0)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [score for _, score in undisturbed[7]]
    options = {"temperature": 0, "logit_bias": {"77": 100}, "logprobs": 0, "return_token_ids": True}
    accepted = grid.metric("spec_decode_num_accepted_tokens_total")
    (speculated,) = grid.complete([77] * 5, max_tokens=40, **options)["choices"]
    assert grid.metric("spec_decode_num_accepted_tokens_total") > accepted
    assert speculated["logprobs"]["token_logprobs"] == served_logprobs(grid, [77] * 45)[4:].tolist()


@pytest.mark.slow
def test_a_draft_model_changes_no_bit_on_ranks_with_an_adapter_and_a_job(
    grid_package, tiny_package, adapter, undisturbed
):
    with serving(grid_package, "--adapter", f"a={adapter}", "--draft-model", tiny_package) as server:
        job = start_job(server, chats(40), n_epochs=2)
        assert streams(server, model="a") == undisturbed
        finish(server, job)
        server.complete([5, 6], max_tokens=60, ignore_eos=True, temperature=0)
        assert server.metric("spec_decode_num_draft_model_tokens_total")


@pytest.mark.parametrize(
    "settings", [{}, {"dropout": 0.2, "gradient_checkpointing": True}, {"method": "dpo"}], ids=["plain", "again", "dpo"]
)
def test_a_grid_trains_as_one_rank_does(grid, single, adapter, tmp_path, settings):
    same_gradients(grid, single, adapter, tmp_path, model="a", **settings)


def test_a_job_that_cannot_run_leaves_the_ranks_in_step(grid, undisturbed):
    workers, job = grid.workers(), start_job(grid, chats(1), learning_rate=100, learning_rate_multiplier=100, alpha=1e4)
    assert "NaN" in wait_until(lambda: grid.openai.fine_tuning.jobs.retrieve(job.id).error).message
    assert (streams(grid, model="a"), grid.workers()) == (undisturbed, workers)


@pytest.mark.slow
def test_streams_and_a_job_share_the_ranks_and_survive_a_crash(grid, undisturbed):
    def version(job):
        return grid.openai.models.retrieve(finish(grid, job).fine_tuned_model).system_fingerprint

    settings = {"n_epochs": 4, "batch_size": 4, "checkpoint_steps": 5}
    alone, job = version(start_job(grid, chats(40), **settings)), start_job(grid, chats(40), **settings)
    wait_until(lambda: latest_step(grid, job) > 5)
    old = grid.workers()

    def kill():
        old[1].kill()
        wait_until(lambda: grid.status("/health") == 503)
        assert grid.status("/live") == 200

    assert streams(grid, kill, model="a") == undisturbed
    assert version(job) == alone
    assert grid.metric("worker_restarts_total") == 1
    assert not any(worker.is_running() for worker in old)


def test_one_frozen_rank_fails_health(grid, undisturbed):
    def freeze():
        grid.workers()[2].suspend()
        wait_until(lambda: grid.status("/health") == 503, timeout=12)
        grid.workers()[2].resume()

    assert streams(grid, freeze, model="a") == undisturbed
    assert grid.status("/health") == 200


def test_on_one_host_only_the_api_listens(grid):
    assert grid.listeners() == {grid.url.removeprefix("http://"), grid.grpc_address}


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [4, 2])
def test_hosts_give_the_bits_of_one_host_and_recover(grid_package, single, undisturbed, adapter, tmp_path, hosts):
    with cluster(grid_package, hosts, "--adapter", f"a={adapter}") as (server, others):
        assert streams(server, lambda: others[-1].workers()[0].kill(), model="a") == undisturbed
        assert server.metric("worker_restarts_total") == 1
        same_gradients(server, single, adapter, tmp_path, model="a")
        server.process.terminate()
        assert [each.process.wait(30) for each in (server, *others)] == [0] * hosts


@pytest.mark.slow
def test_a_failed_rendezvous_says_who_is_missing_and_where(grid_package, tiny_package):
    port = free_port()
    with serving(grid_package, "--rendezvous-timeout", 5, env=host_environment(0, 4, port), wait=False) as front:
        stranger = host_environment(1, 4, port) | {"LT_WORKER_SECRET": "some other long secret"}
        assert "secret differs" in refusal("lt-serve", grid_package, env=stranger)
        assert front.status("/health") == 503
        with serving(grid_package, env=host_environment(2, 4, port), wait=False) as present:
            assert front.process.wait(30) == present.process.wait(30) == 1
            for log in front.log, present.log:
                assert f"in vain for host 1, 3 of 4, at 127.0.0.1:{port}" in log
    alone = refusal("lt-serve", grid_package, "--rendezvous-timeout", 1, env=host_environment(1, 4, port))
    assert f"to join host 0 at 127.0.0.1:{port}" in alone
    assert "use 1, 2, 4 hosts" in refusal("lt-serve", grid_package, "--port", 0, env=host_environment(0, 3, port))
    assert "LT_WORKER_SECRET" in refusal("lt-serve", tiny_package, env={"WORLD_SIZE": "2"})
    for wrong in {"WORLD_SIZE": "0"}, {"RANK": "4"}, {"MASTER_ADDR": "a..b"}:
        assert "RANK below WORLD_SIZE" in refusal("lt-serve", grid_package, env=host_environment(1, 4, port) | wrong)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--tp", "--tp 5 needs a head for each rank, and this model has 4; use 1 to 4"),
        ("--pp", "--pp 5 needs a block for each stage, and this model has 2; use 1 to 2"),
    ],
)
def test_an_impossible_layout_is_refused(tiny_package, option, message):
    assert message in refusal("lt-serve", tiny_package, "--port", 0, option, 5)


@pytest.mark.slow
def test_copied_kv_heads_biases_and_an_odd_vocabulary(tmp_path):
    settings = {"num_key_value_heads": 1, "vocab_size": 49153, "attention_bias": True, "mlp_bias": True}
    folder = make_checkpoint(tmp_path / "odd", **settings, num_hidden_layers=1, tie_word_embeddings=False)
    adapter = "--adapter", f"a={make_adapter(folder, tmp_path / 'a')}"
    with serving(folder, *adapter) as one, serving(folder, "--tp", 3, *adapter) as three:
        same_logprobs(three, one, "a")
        same_gradients(three, one, tmp_path / "a", tmp_path, model="a")


@pytest.mark.slow
def test_an_own_architecture_is_split_where_it_can_be(tiny_folder, adapter, tmp_path):
    source = OWN_ARCHITECTURE.replace(
        "self.attention(x, batch), residual", "self.attention(x, batch).tanh_(), residual"
    )
    whole = compile_package(write(tmp_path, tiny_folder, source), tmp_path / "own.pt2")
    with (
        serving(whole, "--adapter", f"a={adapter}") as one,
        serving(whole, "--tp", 2, "--pp", 2, "--adapter", f"a={adapter}") as four,
    ):
        same_logprobs(four, one, "a")
        same_gradients(four, one, adapter, tmp_path, model="a")


@pytest.mark.slow
def test_twenty_kills_leak_nothing_and_a_stopped_rank_is_replaced(grid_package, tmp_path):
    rng, shared = random.Random(0), set(Path("/dev/shm").iterdir())
    with serving(grid_package, env={"TMPDIR": str(tmp_path)}) as server:
        expected, front, seen = streams(server), psutil.Process(server.process.pid), set()
        server.http.headers["connection"] = "close"
        files = len(front.open_files()), front.num_fds()
        for _ in range(20):
            seen.update(server.workers())
            assert streams(server, lambda: rng.choice(server.workers()).kill()) == expected
        seen.update(server.workers())
        began = time.monotonic()
        assert streams(server, lambda: server.workers()[3].suspend()) == expected
        assert KILL_SECONDS < time.monotonic() - began < 2 * KILL_SECONDS
        assert server.metric("worker_restarts_total") == 21
        assert not any(worker.is_running() for worker in seen)
        wait_until(lambda: len(front.open_files()) <= files[0] and front.num_fds() <= files[1])
    assert (set(Path("/dev/shm").iterdir()), list(tmp_path.iterdir())) == (shared, [])


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (3, 1), (1, 2), (2, 2)])
def test_smollm2(smol_package, tmp_path, tp, pp):
    package = compile_package(smol_package, tmp_path / "ranks.pt2", "--tp", tp, "--pp", pp)
    whole, native = (Package.open(path).native() for path in (smol_package, package))
    for rank in native.ranks:
        assert rank.weight_bytes == pytest.approx((whole.weight_bytes + (pp - 1) * 49152 * 576 * 2) / tp / pp, rel=0.15)
        assert rank.block_bytes <= 1.15 * whole.block_bytes * -(-3 // tp) / 3 / pp
    with serving(smol_package, "--adapter-dir", tmp_path) as one, serving(package) as many:
        same_logprobs(many, one)
        job = finish(many, start_job(many, chats(8), n_epochs=1))
        start = download(many, job, tmp_path / "start")
        assert one.http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "start"}).is_success
        assert many.http.post(
            "/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": job.fine_tuned_model}
        ).is_success
        same_logprobs(many, one, "a")
        same_gradients(many, one, start, tmp_path, model="a", tolerance=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["int8", "fp8", "fp8-block", "nvfp4", "mxfp4"])
def test_a_quantized_layout_keeps_its_perplexity(tmp_path, quant):
    package = compile_package(SMOL, tmp_path / "one.pt2", "--quant", quant)
    with serving(package) as one, serving(package, "--tp", 3) as three:
        ids = one.http.post("/tokenize", json={"prompt": (ROOT / "LICENSE").read_text()}).json()["tokens"]
        assert abs(served_logprobs(three, ids).mean() - served_logprobs(one, ids).mean()) < 0.01


@pytest.mark.slow
def test_lt_tune_runs_on_ranks(grid_package, tmp_path):
    (tmp_path / "data").write_text('{"prompt": "One", "completion": " two"}')
    done = run(
        "lt-tune", grid_package, "--data", tmp_path / "data", "-o", tmp_path / "out", "--target-modules", "k_proj"
    )
    assert done.returncode == 0, done.stderr
    assert "tp 2, pp 2" in done.stderr
