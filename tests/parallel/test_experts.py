"""A mixture of experts through the commands, with each rank holding whole experts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ltserve.package.reader import Package
from tests.adapters import chats, download, everything, finish, make_adapter, start_job, tensors, wait_for, with_adapter
from tests.checkpoints import VARIETIES, make_checkpoint, oracle, random_ids, served_logprobs
from tests.compile.test_architectures import agree_but_for_ties
from tests.harness import compile_package, refusal, serving
from tests.monitoring.test_monitoring import samples

KIND = "granitemoeshared"
IDS = random_ids(300)
WITH_ROUTERS = {"target_modules": ["router", "gate_up_proj", "down_proj", "input_linear"], "router_aux_loss_coef": 0.1}
JOB = WITH_ROUTERS | {"n_epochs": 1, "batch_size": 4, "optimizer": "sgd", "learning_rate": 1}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = make_checkpoint(tmp_path_factory.mktemp("experts") / "base", KIND, **VARIETIES[KIND])
    make_adapter(base, base.parent / "adapter", r=2, **everything(KIND))
    return base


@pytest.fixture(scope="module")
def server(folder):
    package = compile_package(folder, folder.parent / "ep.pt2", "--tp", 2, "--ep")
    with serving(package, "--adapter", f"theirs={folder.parent / 'adapter'}") as server:
        yield server


def test_each_rank_holds_half_the_experts_and_together_they_are_transformers(server, folder):
    for rank, held in zip(Package.open(folder.parent / "ep.pt2").native().ranks, ("012", "345"), strict=True):
        parts = [part for spec in rank.weights for part in spec.parts if ".experts." in part.name]
        assert {(part.name.split(".")[5], part.held == part.shape) for part in parts} == {(e, True) for e in held}
    agree_but_for_ties(served_logprobs(server, IDS), oracle(folder), IDS)
    adapted = with_adapter(folder, folder.parent / "adapter")
    agree_but_for_ties(served_logprobs(server, IDS, model="theirs"), adapted, IDS)


def test_batching_changes_nothing_and_the_load_is_counted(server):
    def ask(seed):
        options = {"max_tokens": 8, "seed": 0, "logprobs": 0, "ignore_eos": True}
        return server.complete(random_ids(5 + seed, seed), model=[server.model, "theirs"][seed % 2], **options)[
            "choices"
        ]

    assert list(ThreadPoolExecutor(8).map(ask, range(8))) == list(map(ask, range(8)))
    load = [sample for sample in samples(server.http.get("/metrics").text) if "expert_tokens" in sample.name]
    totals = [sum(sample.value for sample in load if sample.labels["layer"] == layer) for layer in "01"]
    assert len(load) == 12 and totals[0] == totals[1] >= 3 * 2 * sum(range(12, 20))


def test_a_job_trains_experts_and_routers_into_an_adapter_that_peft_reads(server, folder, tmp_path):
    job = finish(server, start_job(server, chats(8), **JOB))
    adapter = download(server, job, tmp_path / "tuned")
    assert len(tensors(adapter)) == 2 * 2 * 4 and all(tensor.any() for tensor in tensors(adapter).values())
    agree_but_for_ties(served_logprobs(server, IDS, model=job.fine_tuned_model), with_adapter(folder, adapter), IDS)
    for settings, reason in ({"dropout": 0.1}, "take no dropout"), ({"router_aux_loss_coef": 1}, "needs a router"):
        assert reason in wait_for(server, start_job(server, chats(8), **settings)).error.message


@pytest.mark.parametrize("layout", ["--tp 1", "--tp 2", "--tp 2 --pp 2 --ep"])
def test_other_layouts_answer_and_train_alike(server, folder, tmp_path, layout):
    with serving(compile_package(folder, tmp_path / "other.pt2", *layout.split())) as other:
        assert (served_logprobs(other, IDS) - served_logprobs(server, IDS)).abs().median() < 1e-4
        ours, theirs = (
            tensors(download(each, finish(each, start_job(each, chats(8), **JOB)), tmp_path / str(i)))
            for i, each in enumerate((server, other))
        )
    for name, tensor in ours.items():
        assert torch.dist(tensor, theirs[name]) < 2e-3 * tensor.norm(), name


def test_merging_calibrating_and_refusing(folder, tiny_folder, tmp_path):
    adapted = with_adapter(folder, folder.parent / "adapter")
    with serving(compile_package(folder, tmp_path / "merged.pt2", "--merge", folder.parent / "adapter")) as merged:
        for matrix in (model := adapted.merge_and_unload()).parameters():
            matrix.data = matrix.data.half().float()
        agree_but_for_ties(exact := served_logprobs(merged, IDS), model, IDS)
    options = "--quant", "nvfp4", "--calibrate", __file__, "--tp", 2
    with serving(compile_package(tmp_path / "merged.pt2", tmp_path / "small.pt2", *options)) as small:
        assert 0 < (served_logprobs(small, IDS) - exact).abs().median() < 0.15
    assert "has none" in refusal("lt-compile", tiny_folder, "--tp", 2, "--ep", "-o", tmp_path / "no.pt2")
