"""Files and fine-tuning jobs, through the official SDK."""

import csv
import hashlib
import json

import httpx
import openai
import pytest
import safetensors
import torch

from tests.adapters import (
    WEIGHTS,
    chat,
    chats,
    download,
    events_of,
    finish,
    jsonl,
    latest_step,
    preference,
    start_job,
    upload,
    wait_for,
    with_adapter,
)
from tests.checkpoints import oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.harness import serving, wait_until
from tests.serving.wire import COMPLETIONS, ROUTES, deltas, events, open_stream, post, refusal

QUICK = {"n_epochs": 2, "batch_size": 4, "learning_rate": 0.02}
LONG = QUICK | {"n_epochs": 50, "checkpoint_steps": 1000}
IDS = random_ids(60)


@pytest.fixture(scope="module")
def server(tiny_package, tmp_path_factory):
    with serving(tiny_package, "--data-dir", tmp_path_factory.mktemp("data"), "--train-memory", "36MiB") as server:
        yield server


@pytest.fixture(scope="module")
def job(server):
    return finish(server, start_job(server, chats(40), chats(8, seed=1), suffix="weekly", **QUICK))


def fingerprint(server, job):
    return server.openai.models.retrieve(job.fine_tuned_model).system_fingerprint


def test_a_job_reports_its_steps_checkpoints_and_results(server, job, tmp_path):
    assert job.fine_tuned_model.startswith(f"ft:{server.model}:ltserve:weekly:")
    assert (job.hyperparameters.n_epochs, job.method.supervised.hyperparameters.rank) == (2, 8)
    tokens = sum(post(server, "/tokenize", **row, add_generation_prompt=False)["count"] - 1 for row in chats(40))
    assert job.trained_tokens == 2 * tokens

    metrics = [event.data for event in events_of(server, job) if event.type == "metrics"]
    assert [data["step"] for data in metrics if "train_loss" in data] == list(range(1, 21))
    losses = {data["step"]: data["valid_loss"] for data in metrics if "valid_loss" in data}
    assert list(losses) == [0, 10, 20]
    assert losses[20] < losses[0] / 2
    checkpoints = server.openai.fine_tuning.jobs.checkpoints.list(job.id, limit=1)
    assert [(c.step_number, c.metrics.full_valid_loss) for c in checkpoints] == [(20, losses[20]), (10, losses[10])]
    last, first = (served_logprobs(server, IDS, model=c.fine_tuned_model_checkpoint) for c in checkpoints)
    assert torch.equal(last, served_logprobs(server, IDS, model=job.fine_tuned_model))
    assert not torch.equal(first, last)
    with (download(server, job, tmp_path / "result") / "step_metrics.csv").open() as table:
        assert {
            int(row["step"]): float(row["valid_loss"]) for row in csv.DictReader(table) if row["valid_loss"]
        } == losses


def test_the_result_loads_in_peft_and_says_where_it_came_from(server, job, tiny_folder, tmp_path):
    folder = download(server, job, tmp_path / "result")
    agree(
        served_logprobs(server, IDS, model=job.fine_tuned_model),
        oracle_logprobs(with_adapter(tiny_folder, folder), IDS),
    )
    with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        record = json.loads(file.metadata()["ltserve"])
    assert record["data_sha256"] == hashlib.sha256(jsonl(chats(40))).hexdigest()
    assert record["settings"].items() >= QUICK.items()


def test_the_trainer_scores_as_the_server_does(server, job):
    scores = []
    for row in chats(8, seed=1):
        prompt = post(server, "/tokenize", messages=row["messages"][:1])["count"]
        ids = post(server, "/tokenize", **row, add_generation_prompt=False)["tokens"][:-1]  # a newline follows the end
        scores.append(served_logprobs(server, ids, model=job.fine_tuned_model)[prompt - 1 :])
    (checkpoint, _) = server.openai.fine_tuning.jobs.checkpoints.list(job.id)
    assert checkpoint.metrics.valid_loss == pytest.approx(-torch.cat(scores).double().mean().item(), abs=1e-6)


def test_windows_line_endings_and_concurrent_requests_do_not_change_the_adapter(server, job):
    request = {"prompt": [5], "max_tokens": 2000, "temperature": 0, "ignore_eos": True}
    windows = b"\xef\xbb\xbf" + jsonl(chats(40)).replace(b"\n", b"\r\n \r\n")
    again = start_job(server, windows, chats(8, seed=1), **QUICK)
    running = open_stream(server, **request)
    assert fingerprint(server, finish(server, again)) == fingerprint(server, job)
    text = "".join(delta["text"] for delta in deltas(events(running.read().decode())))
    assert text == post(server, COMPLETIONS, **request)["choices"][0]["text"]


def test_a_job_can_start_from_an_adapter(server, job):
    further = finish(server, start_job(server, chats(8), chats(8, seed=1), model=job.fine_tuned_model, n_epochs=1))
    before, after = (
        [e.data["valid_loss"] for e in events_of(server, j) if "valid_loss" in e.data] for j in (job, further)
    )
    assert after[0] == before[-1]


def test_dpo_starts_equal_to_its_reference_and_learns_the_preference(server, job):
    def pairs(seed):
        return [preference(row["messages"][0]["content"], "no", "yes indeed") for row in chats(16, seed)]

    tuned = finish(server, start_job(server, pairs(0), pairs(1), model=job.fine_tuned_model, method="dpo", **QUICK))
    first, *_, last = (event.data for event in events_of(server, tuned) if "valid_loss" in event.data)
    assert first["valid_loss"] == pytest.approx(0.693147, abs=1e-6)
    assert (first["valid_preference_accuracy"], last["valid_preference_accuracy"]) == (0, 1)


def test_early_stopping_yields_the_best_checkpoint(server):
    other = [chat("red", "something else entirely")]
    job = finish(
        server, start_job(server, chats(40), other, **LONG | {"checkpoint_steps": 5}, early_stopping_patience=2)
    )
    checkpoints = list(server.openai.fine_tuning.jobs.checkpoints.list(job.id))
    best = min(checkpoints, key=lambda checkpoint: checkpoint.metrics.valid_loss)
    assert checkpoints.index(best) == 2
    assert (
        fingerprint(server, job) == server.openai.models.retrieve(best.fine_tuned_model_checkpoint).system_fingerprint
    )


def test_a_pause_changes_nothing_and_lets_the_next_job_run(server):
    jobs, settings = server.openai.fine_tuning.jobs, LONG | {"n_epochs": 15, "dropout": 0.1}
    paused, plain = (start_job(server, chats(40), **settings) for _ in range(2))
    wait_until(lambda: latest_step(server, paused))
    assert server.jobs.pause(paused.id).status == "paused"
    plain = finish(server, plain)
    assert latest_step(server, paused) < 150
    jobs.resume(paused.id)
    assert fingerprint(server, finish(server, paused)) == fingerprint(server, plain)
    assert [event.data["step"] for event in events_of(server, paused) if event.data] == list(range(1, 151))


def test_a_cancelled_job_stays_cancelled_and_frees_its_file(server):
    client, job = server.openai, start_job(server, chats(200), **LONG)
    wait_until(lambda: latest_step(server, job))
    with pytest.raises(openai.BadRequestError, match="still needs this file"):
        client.files.delete(job.training_file)
    cancelled = client.fine_tuning.jobs.cancel(job.id)
    assert (cancelled.status, cancelled.fine_tuned_model) == ("cancelled", None)
    with pytest.raises(openai.BadRequestError, match="is cancelled"):
        client.fine_tuning.jobs.resume(job.id)
    assert client.files.delete(job.training_file).deleted


def test_a_deleted_model_is_gone_with_its_files(server):
    job = finish(server, start_job(server, chats(2), n_epochs=1))
    assert server.openai.models.delete(job.fine_tuned_model).deleted
    assert (
        server.status(f"/v1/models/{job.fine_tuned_model}") == server.status(f"/v1/files/{job.result_files[2]}") == 404
    )


def test_cut_and_dropped_lines_are_counted(server):
    rows = [chat("red " * 60, "yes"), chat("red", "yes " * 60), *chats(2)]
    job = finish(server, start_job(server, rows, max_length=50, n_epochs=1))
    cut, dropped = (event.message for event in events_of(server, job) if event.level == "warn")
    assert "2 lines (1, 2) were cut" in cut
    assert "1 line (1) was dropped" in dropped


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([chat("red " * 60, "yes")], {"max_length": 32}, "no token to train on"),
        (jsonl(chats(1)) + b"\n{oops\n", {}, "line 3: "),
        ([preference("red", "yes", "no")], {}, "for the method dpo"),
        ([preference("red", "so " * 30 + "yes", "so " * 30)], {"method": "dpo", "max_length": 40}, "no difference"),
        (chats(1), {"n_epochs": 1, "learning_rate": 100, "learning_rate_multiplier": 100, "alpha": 1e4}, "is NaN"),
        ([chat("red " * 1900, "yes")] * 2, {"rank": 16, "gradient_checkpointing": False}, "raise --train-memory"),
    ],
)
def test_a_job_that_fails_says_why_and_leaves_serving_alone(server, rows, settings, message):
    worker, job = server.worker().pid, wait_for(server, start_job(server, rows, **settings))
    assert (job.status, job.fine_tuned_model) == ("failed", None)
    assert message in job.error.message
    assert events_of(server, job)[-1].level == "error"
    assert server.complete("Hi")["choices"]
    assert server.worker().pid == worker


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 129}, "--max-lora-rank"),
        ({"n_epochs": 0}, "n_epochs"),
        ({"epochs": 1}, "unknown field `epochs`"),
        ({"target_modules": ["qproj"]}, "it has .*q_proj"),
        ({"early_stopping_patience": 1}, "needs a validation file"),
        ({"suffix": "../sibling"}, "suffix"),
    ],
)
def test_bad_settings_are_refused_at_once(server, settings, message):
    with pytest.raises(openai.BadRequestError, match=message):
        start_job(server, chats(1), **settings)


def test_a_files_name_is_only_a_label(server):
    client, data = server.openai, jsonl(chats(3))
    file = client.files.create(file=("../żółć.jsonl", data), purpose="fine-tune")
    assert (file.filename, file.bytes, client.files.content(file.id).read()) == ("../żółć.jsonl", len(data), data)
    newer = upload(client, data)
    assert [found.id for found in client.files.list(limit=1)][:2] == [newer.id, file.id]
    client.files.delete(file.id)
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)


def test_a_page_from_another_site_cannot_train(server):
    assert refusal(server.http.post("/v1/fine_tuning/jobs", json={}, headers={"sec-fetch-site": "cross-site"}), 403)


def test_only_the_admin_key_trains_or_changes_adapters(tiny_package):
    with serving(tiny_package, "--api-key", "user", "--admin-key", "admin") as server:

        def statuses(key):
            with httpx.Client(
                base_url=server.url, headers={"authorization": f"Bearer {key}"}, trust_env=False
            ) as client:
                return {route: client.request(*route).status_code for route in ROUTES}

        assert not {401, 403} & set(statuses("admin").values())
        assert {path for (_, path), status in statuses("user").items() if status != 403} == {
            *("/health", "/live", "/metrics", "/tokenize", "/detokenize", "/v1/models", "/v1/models/{name:path}"),
            *("/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/dashboard", "/openapi.json"),
            *("/rerank", "/v1/rerank", "/classify", "/v1/messages", "/v1/messages/count_tokens"),
            *("/v1/responses", "/v1/responses/{id}", "/v1/responses/{id}/input_items"),
            *("/", "/v1/chat/completions/{id}", "/v1/chat/completions/{id}/messages"),
            *(path for _, path in ROUTES if path.startswith("/v2")),
        }
        assert statuses("user")["DELETE", "/v1/models/{name:path}"] == 403
