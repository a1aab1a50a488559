"""Deletion, retention, the disk limit and backups."""

import asyncio
import random
import re
import zipfile

import openai
import pytest

from ltserve.serving.responses.store import ResponseContext, ResponseStore, StoredResponse
from ltserve.serving.storage.store import DataStore
from tests.adapters import chat, chats, finish, jsonl, latest_step, start_job, upload, wait_for
from tests.harness import read_files, refusal, run, serving, suspended, wait_until
from tests.serving import wire
from tests.serving.finetuning.test_durability import outcome

MARKER = "zq-marker"


def files_containing(folder, text=MARKER):
    return [path.name for path, data in read_files(folder).items() if text.encode() in data]


def run_batch(client, rows):
    file = client.files.create(file=("batch.jsonl", jsonl(rows)), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    return wait_until(lambda: (now := client.batches.retrieve(batch.id)).status in ("completed", "failed") and now)


def test_a_deletion_leaves_none_of_the_text(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        client = server.openai

        def gone(path):
            assert files_containing(tmp_path)
            assert server.http.delete(path).is_success
            assert files_containing(tmp_path) == []

        job = finish(server, start_job(server, [chat(MARKER, "yes") | {MARKER: 1}] * 4, n_epochs=1))
        gone(f"/v1/files/{job.training_file}")
        assert server.complete("Hi", model=job.fine_tuned_model)
        job = wait_for(server, start_job(server, [{"messages": [{"role": MARKER}]}]))
        assert MARKER in job.error.message
        gone(f"/v1/files/{job.training_file}")

        line = {"custom_id": "1", "method": "POST", "url": "/v1/responses"}
        line["body"] = {"input": MARKER, "max_output_tokens": 2}
        gone(f"/v1/files/{run_batch(client, [line]).input_file_id}")
        gone(f"/v1/files/{run_batch(client, [line | {'url': MARKER}]).input_file_id}")
        gone(f"/v1/files/{run_batch(client, [line | {'custom_id': MARKER}]).input_file_id}?cascade=true")

        asked = {"model": server.model, "max_output_tokens": 2}
        gone(f"/v1/responses/{client.responses.create(input=MARKER, **asked).id}")
        root = latest = client.responses.create(input=MARKER, **asked)
        for _ in range(2):
            latest = client.responses.create(input="More", previous_response_id=latest.id, **asked)
        gone(f"/v1/responses/{root.id}?cascade=true")

        root = client.responses.create(input=MARKER, **asked)
        with suspended(server):
            running = client.responses.create(input="More", previous_response_id=root.id, stream=True, **asked)
            gone(f"/v1/responses/{root.id}?cascade=true")
        *_, last = running
        assert (last.response.store, server.status(f"/v1/responses/{last.response.id}")) == (False, 404)
        assert files_containing(tmp_path) == []

        job = finish(server, start_job(server, chats(4, seed=1), n_epochs=2))
        later = finish(server, start_job(server, chats(4), model=job.fine_tuned_model, n_epochs=1))
        wire.post(server, "/v1/names/n/promote", model=later.fine_tuned_model)
        assert server.complete("Hi", model="n")
        with suspended(server):  # so that the second has to wait
            ahead = start_job(server, chats(4))
            wait_until(lambda: server.jobs.retrieve(ahead.id).status == "running")
            waiting = start_job(server, chats(4), model=job.fine_tuned_model)
            wait_until(lambda: server.jobs.retrieve(waiting.id).status == "queued")
            for each in waiting, ahead:
                server.jobs.cancel(each.id)
        path = f"/v1/files/{job.training_file}?cascade=true"
        assert "A version of 'n'" in wire.refusal(server.http.delete(path))["message"]
        assert server.http.delete("/v1/names/n").is_success and server.http.delete(path).is_success
        assert [each.name for each in read_files(tmp_path)].count("adapter_model.safetensors") == 1  # the first job's


def test_rows_that_the_database_has_moved_about_leave_no_copy(tmp_path):
    async def churn():
        rng, archive, live = random.Random(0), ResponseStore(store := DataStore(tmp_path), 1), []
        await store.run(lambda: store.execute("PRAGMA synchronous = OFF"))
        for number in range(6000):
            if live and rng.random() < 0.45:
                await archive.delete(f"resp_{live.pop(rng.randrange(len(live)))}", cascade=False)
            else:
                await archive.put(
                    StoredResponse({"id": f"resp_{number}", "text": f"<{number}>" * rng.randint(1, 90)}, [], set()),
                    ResponseContext([], [], set()),
                )
                live.append(number)
        return set(live)

    live = asyncio.run(churn())
    left = b"".join(path.read_bytes() for path in tmp_path.glob("ltserve.db*"))
    assert set(map(int, re.findall(rb"<(\d+)><\1>", left))) <= live
    assert len(re.findall(rb"<\d+>", left)) > len(live)


def test_old_data_expires_except_what_a_name_points_to(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        job = finish(server, start_job(server, [chat(MARKER, "yes")] * 4, n_epochs=3))
        _, dropped, promoted = (
            each.fine_tuned_model_checkpoint for each in server.openai.fine_tuning.jobs.checkpoints.list(job.id)
        )
        for model in promoted, job.fine_tuned_model:
            wire.post(server, "/v1/names/n/promote", model=model)
        server.openai.responses.create(model="n", input=MARKER, max_output_tokens=2)
        waiting = server.jobs.pause(start_job(server, chats(200), n_epochs=50).id)
    retention = [f"--keep-{kind}=1e-6" for kind in ("files", "checkpoints", "responses")]
    with serving(tiny_package, "--data-dir", tmp_path, *retention) as server:
        wait_until(lambda: not server.http.get(f"/v1/models/{dropped}").is_success and not files_containing(tmp_path))
        assert [each.step_number for each in server.openai.fine_tuning.jobs.checkpoints.list(job.id)] == [12, 4]
        assert [file.id for file in server.openai.files.list(purpose="fine-tune")] == [waiting.training_file]
        assert len(server.openai.fine_tuning.jobs.retrieve(job.id).result_files) == 5  # all but the table
        wire.post(server, "/v1/names/n/rollback")
        fingerprints = {server.complete("Hi", model=model)["system_fingerprint"] for model in ("n", promoted)}
        assert len(fingerprints) == 1
        (left := tmp_path / "adapters" / ("0" * 32)).mkdir()  # as by a deletion while requests were using it
        wait_until(lambda: not left.exists())


def test_the_disk_limit_refuses_more_until_something_is_deleted(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path, "--max-disk", "1MB") as server:
        file = upload(server.openai, b" " * 950_000)
        with pytest.raises(openai.APIStatusError, match=r"507.*--max-disk"):
            upload(server.openai, b" " * 100_000)
        assert "--max-disk" in wait_for(server, start_job(server, chats(4), n_epochs=1)).error.message
        assert server.metric("disk_usage_perc") > 0.9
        assert server.complete("Hi")["choices"]
        server.openai.files.delete(file.id)
        finish(server, start_job(server, chats(4), n_epochs=1))


@pytest.mark.slow
def test_a_backup_taken_during_a_job_restores_everything(tiny_package, tmp_path):
    def state(server):
        client = server.openai
        files = {file.id: client.files.content(file.id).read() for file in client.files.list()}
        return files, server.http.get("/v1/names/n").json(), server.complete("Hi", model="n", seed=0)["choices"]

    (shared := tmp_path / "shared").mkdir()
    zipped, restored = tmp_path / "backup.zip", tmp_path / "restored"
    with serving(tiny_package, "--data-dir", tmp_path / "data", "--adapter-dir", shared) as server:
        done = [finish(server, start_job(server, chats(4, seed), n_epochs=1)) for seed in range(2)]
        for job in done:
            wire.post(server, "/v1/names/n/promote", model=job.fine_tuned_model)
        files, *rest = state(server)
        running = start_job(server, chats(40), n_epochs=4, batch_size=4)
        wait_until(lambda: latest_step(server, running))
        with suspended(server):
            zipped.write_bytes(server.http.get("/v1/backup").raise_for_status().content)
            assert server.jobs.retrieve(running.id).status == "running"
        result = outcome(server, running)
        assert run("lt-admin", "backup", server.url, "-o", tmp_path / "later.zip").returncode == 0

    assert run("lt-admin", "restore", zipped, "--data-dir", restored).returncode == 0
    with serving(tiny_package, "--data-dir", restored) as server:
        now, *others = state(server)
        assert files.items() <= now.items() and others == rest
        assert [server.openai.fine_tuning.jobs.retrieve(job.id) for job in done] == done
        assert outcome(server, running) == result
        assert wire.post(server, "/v1/names/n/rollback")["serving"] == [1]

    assert "not empty" in refusal("lt-admin", "restore", tmp_path / "later.zip", "--data-dir", restored)
    whole, middle = zipped.read_bytes(), zipped.stat().st_size // 2
    for damaged in whole[:middle], whole[:middle] + bytes(b ^ 1 for b in whole[middle:][:999]) + whole[middle + 999 :]:
        zipped.write_bytes(damaged)
        assert "not a complete backup" in refusal("lt-admin", "restore", zipped, "--data-dir", tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "later.zip", "a") as archive:
        archive.writestr("../beside", "")
    assert "does not belong" in refusal("lt-admin", "restore", tmp_path / "later.zip", "--data-dir", tmp_path / "new")
    assert not list(tmp_path.glob("new/*"))


def test_a_file_expires_when_its_upload_asked_even_after_a_restart(tiny_package, tmp_path):
    def add(server, text, seconds):
        lifetime = {"anchor": "created_at", "seconds": seconds}
        return server.openai.files.create(file=("a.jsonl", text.encode()), purpose="batch", expires_after=lifetime)

    with serving(tiny_package, "--data-dir", tmp_path) as server:
        with pytest.raises(openai.BadRequestError, match="use 1 to 2592000"):
            add(server, "", 0)
        kept, brief = add(server, "kept", 3600), add(server, MARKER, 1)
        assert kept.expires_at == kept.created_at + 3600
        wait_until(lambda: server.status(f"/v1/files/{brief.id}") == 404, timeout=10)
        add(server, MARKER, 2)
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        wait_until(lambda: list(server.openai.files.list()) == [kept], timeout=10)
        wait_until(lambda: [path.name for path in (tmp_path / "files").iterdir()] == [kept.id], timeout=10)
