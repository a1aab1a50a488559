"""Promoting and rolling back, on replicas that share a folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ltserve.serving.adapters.registry import key_of
from tests.adapters import WEIGHTS, chat, chats, download, finish, jsonl, make_adapter, start_job, upload
from tests.harness import BIN, refusal, run, serving, suspended, wait_until
from tests.monitoring.test_monitoring import samples
from tests.serving import wire


@pytest.fixture(scope="module")
def adapters(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        make_adapter(tiny_folder, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def shared(adapters, tmp_path_factory):
    return shutil.copytree(adapters, tmp_path_factory.mktemp("shared"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def first(tiny_package, shared):
    with serving(tiny_package, "--adapter-dir", shared, *(f"--adapter={name}={shared / name}" for name in "abc")) as s:
        yield s


@pytest.fixture(scope="module")
def second(tiny_package, shared):
    with serving(tiny_package, "--adapter-dir", shared) as server:
        yield server


def answer(server, model, **options):
    """The reply's fingerprint, and log-probabilities that show which weights were really used."""
    body = {"model": model, "prompt": "Hi", "temperature": 0, "max_tokens": 2, "logprobs": 0, **options}
    reply = server.http.post(wire.COMPLETIONS, json=body).json()
    return "choices" in reply and (reply["system_fingerprint"], *reply["choices"][0]["logprobs"]["token_logprobs"])


def change(server, name, action, **body):
    return wire.post(server, f"/v1/names/{name}/{action}", **body)


def refused(server, name, action, status=400, **body):
    return wire.refusal(server.http.post(f"/v1/names/{name}/{action}", json=body), status)["message"]


def test_replicas_follow_a_promotion_a_canary_and_a_rollback(first, second):
    a, b = answer(first, "a"), answer(first, "b")
    change(first, "team/support", "promote", model="a", author="ada", note="first")
    assert answer(first, "team/support") == a
    wait_until(lambda: answer(second, "team/support") == a)

    change(second, "team/support", "promote", model="b", canary=0.5)
    wait_until(lambda: "canary_fingerprint" in first.http.get("/v1/models/team/support").json())
    picks = [[answer(server, "team/support", user=f"u{i}") for i in range(20)] for server in (first, second, first)]
    assert picks[0] == picks[1] == picks[2] and set(picks[0]) == {a, b}
    assert {answer(first, "team/support") for _ in range(40)} == {a, b}

    assert change(first, "team/support", "promote")["serving"] == [2]
    wait_until(lambda: {answer(second, "team/support", user=f"u{i}") for i in range(20)} == {b})
    state = change(second, "team/support", "rollback")
    wait_until(lambda: answer(first, "team/support") == a)
    assert [(each["action"], each["version"]) for each in state["changes"]] == [
        *(("promote", 1), ("canary", 2), ("promote", 2), ("rollback", 1))
    ]
    assert [(each["author"], each["source"], each["system_fingerprint"]) for each in state["versions"]] == [
        *(("ada", "a", a[0]), ("127.0.0.1", "b", b[0]))
    ]
    assert change(first, "team/support", "promote", model="a")["changes"] == state["changes"]

    counted = {
        (sample.labels["version"], sample.labels["outcome"])
        for sample in samples(first.http.get("/metrics").text)
        if sample.name == "ltserve:version_requests_total" and sample.labels["name"] == "team/support" and sample.value
    }
    assert counted == {("1", "ok"), ("2", "ok")}
    assert first.http.delete("/v1/names/team/support").is_success
    wait_until(lambda: not answer(second, "team/support"))


def test_a_jobs_version_says_what_it_was_made_from_and_outlives_the_jobs_model(first, second, shared):
    job = finish(first, start_job(first, chats(8), n_epochs=2))
    checkpoint = first.openai.fine_tuning.jobs.checkpoints.list(job.id).data[-1].fine_tuned_model_checkpoint
    wanted = answer(first, checkpoint)
    assert "replica that trained it" in refused(second, "tuned", "promote", model=checkpoint)
    for model in checkpoint, job.fine_tuned_model:
        done = run("lt-admin", "promote", first.url, "tuned", model, "--note", "[red]\x1b[2J", "--author", "ada")
        assert done.returncode == 0, done.stderr
    assert "[red]\\x1b[2J" in done.stdout
    early, late = json.loads(run("lt-admin", "versions", second.url, "tuned", "--json").stdout)["versions"]
    assert (early["job"], early["training_file"], 2 * early["steps"]) == (job.id, job.training_file, late["steps"])
    assert len(early["data_sha256"]) == 64

    half = download(first, job, shared / "half") / WEIGHTS
    half.write_bytes(half.read_bytes()[:-1000] + bytes(1000))  # like an unfinished copy into a preallocated file
    assert "half copied" in refused(first, "tuned", "promote", model="half")

    first.openai.models.delete(checkpoint)
    assert run("lt-admin", "rollback", second.url, "tuned").returncode == 0
    assert answer(second, "tuned") == wanted
    assert "no earlier version" in refusal("lt-admin", "rollback", second.url, "tuned")
    change(first, "tuned", "forget", version=2)
    assert not (shared / "ltserve-names/versions" / late["digest"]).exists()
    assert "forgotten" in refused(first, "tuned", "rollback", version=2)


@pytest.mark.slow
def test_a_bad_version_leaves_the_old_one_serving_and_raises_the_alert(tiny_package, adapters, shared, first, tmp_path):
    """The folder reaches this replica piece by piece, as under rsync."""
    a, c, source = answer(first, "a"), answer(first, "c"), shared / "ltserve-names"
    change(first, "synced", "promote", model="a")
    copy = shutil.copytree(source, tmp_path / "ltserve-names")
    with serving(tiny_package, "--adapter-dir", tmp_path) as server:
        digest = change(first, "synced", "promote", model="c")["versions"][1]["digest"]
        shutil.copytree(adapters / "b", copy / "versions" / digest)
        for file in source.glob("*.json"):
            shutil.copy(file, copy)
        wait_until(lambda: "not those that were promoted" in server.log)
        assert (answer(server, "synced"), server.metric("name_faults")) == (a, 1)
        with serving(tiny_package, "--adapter-dir", tmp_path) as fresh:
            assert (answer(fresh, "synced"), fresh.http.get("/v1/names/synced").json()["serving"]) == (a, [1])

        shutil.copytree(source / "versions" / digest, copy / "versions" / digest, dirs_exist_ok=True)
        wait_until(lambda: answer(server, "synced") == c and not server.metric("name_faults"))
        copy.rename(tmp_path / "away")
        wait_until(lambda: "missing from the folder" in server.log)
        assert answer(server, "synced") == c


def test_an_unreadable_name_is_never_treated_as_absent(first, shared):
    file = upload(first.openai, b"{}")
    change(first, "torn", "promote", model="a")
    whole = (path := shared / f"ltserve-names/{key_of('torn')}.json").read_bytes()
    calls = [("GET", "/v1/backup"), ("GET", "/v1/names/torn"), ("DELETE", f"/v1/files/{file.id}?cascade=true")]
    try:
        for spoil, error in (path.unlink, "missing"), (path.touch, "damaged"):
            spoil()
            assert error in first.http.get("/v1/names").json()["faults"][0]
            for call in calls:
                assert error in wire.refusal(first.http.request(*call), 507)["message"]
        assert "damaged" in first.http.delete("/v1/names/torn").json()["error"]["message"]
        assert answer(first, "torn") == answer(first, "a")
    finally:
        path.write_bytes(whole)
    assert all(first.http.request(*call).is_success for call in calls)
    path.unlink()
    assert first.http.delete("/v1/names/torn").is_success and not answer(first, "torn")


def test_a_replica_follows_while_its_worker_loads(tiny_package, first, shared):
    with serving(tiny_package, "--adapter-dir", shared, wait=False) as server:
        wait_until(server.workers)
        with suspended(server):
            wait_until(lambda: server.status("/v1/models") == 200)
            change(first, "early", "promote", model="a")
            wait_until(lambda: server.status("/v1/models/early") == 200)
            assert server.status("/health") == 503


def test_a_restart_with_the_old_flags_never_undoes_a_promotion(tiny_package, adapters, first, tmp_path):
    flags = f"--adapter=n={adapters / 'a'}", "--data-dir", tmp_path / "data"
    with serving(tiny_package, *flags) as server:
        model = finish(server, start_job(server, chats(8), n_epochs=1)).fine_tuned_model
        tuned = answer(server, model)
        assert change(server, "n", "promote", model=model)["live"] == 2
    (shared := tmp_path / "shared").mkdir()
    with serving(tiny_package, *flags, "--adapter-dir", shared) as server:  # which takes the names over
        assert answer(server, "n") == tuned
    with serving(tiny_package, flags[0], "--adapter-dir", shared) as server:
        assert answer(server, "n") == tuned
        change(server, "n", "rollback")
        assert answer(server, "n") == answer(first, "a") != tuned


@pytest.mark.slow
def test_a_promotion_outlasts_the_absence_of_the_shared_folder(tiny_package, adapters, first, tmp_path):
    shared = shutil.copytree(adapters, tmp_path / "shared")
    alone = tiny_package, "--data-dir", tmp_path / "data"
    with serving(*alone, "--adapter-dir", shared) as server:
        for model in "ab":
            change(server, "n", "promote", model=model)
    with serving(*alone) as server:
        assert "--adapter-dir" in server.http.get("/v1/names").json()["faults"][0]
        model = finish(server, start_job(server, chats(8), n_epochs=1)).fine_tuned_model
        change(server, "n", "promote", model=model)
        tuned = answer(server, model)
        assert "would come back" in wire.refusal(server.http.delete("/v1/names/n"))["message"]

    shared.rename(tmp_path / "unmounted")
    shared.mkdir()
    with serving(*alone, "--adapter-dir", shared) as server:
        assert "mount it" in server.http.get("/v1/names").json()["faults"][0]
        assert "mount it" in refused(server, "other", "promote", 507, model=model)
        assert (answer(server, "n"), server.status("/v1/backup"), list(shared.iterdir())) == (tuned, 507, [])

        (tmp_path / "unmounted").replace(shared)
        wait_until(lambda: not server.http.get("/v1/names").json()["faults"])
        assert (answer(server, "n"), server.http.get("/v1/names/n").json()["live"]) == (tuned, 3)
        path = shared / f"ltserve-names/{key_of('n')}.json"
        old = json.loads(path.read_text()) | {"written_at": 1, "changes": []}
        for earlier in "ba":
            change(server, "n", "rollback")
            assert answer(server, "n") == answer(first, earlier)

        path.write_text(json.dumps(old))  # as when a mount hides the folder that was written to
        assert "is older than" in server.http.get("/v1/names/n").json()["fault"]
        assert answer(server, "n") == answer(first, "a")
        assert not change(server, "n", "promote", model=model)["fault"] and answer(server, "n") == tuned

    with serving(*alone, "--adapter-dir", shutil.copytree(adapters, tmp_path / "staging")) as server:
        assert not answer(server, "n")
        assert change(server, "n", "promote", model="c")["live"] == 1
    with serving(*alone, "--adapter-dir", shared) as server:
        assert answer(server, "n") == tuned
    with serving(*alone, f"--adapter=n={adapters / 'b'}") as server:
        assert answer(server, "n") == answer(first, "b")


def test_mistakes_are_refused_and_change_nothing(first):
    assert "Nothing has been promoted" in refused(first, "new", "rollback", 404)
    assert "needs another version" in refused(first, "new", "promote", model="a", canary=0.1)
    assert "outside --adapter-dir" in refused(first, "new", "promote", model="..")
    assert "cannot be named" in refused(first, first.model, "promote", model="a")
    assert not answer(first, "new")

    change(first, "new", "promote", model="a")
    assert "has no canary" in refused(first, "new", "promote")
    assert "has no version 7" in refused(first, "new", "rollback", version=7)
    assert "has a history" in wire.refusal(first.http.delete("/v1/models/new"))["message"]
    wire.post(first, "/v1/load_lora_adapter", lora_name="new", lora_path="b")
    assert first.http.get("/v1/names/new").json()["live"] == 2


@pytest.mark.slow
def test_the_example_of_three_weeks(smol_package, tmp_path):
    kinds = {"animal": ["cat", "dog", "fish", "owl", "cow"], "colour": ["red", "green", "blue", "pink", "grey"]}
    rows = [
        chat(f"{start} {word}", kind) for start in ("A", "The", "My", "One") for kind in kinds for word in kinds[kind]
    ]
    (tmp_path / "train.jsonl").write_bytes(jsonl(2 * rows))
    (tmp_path / "test.jsonl").write_bytes(jsonl(rows[:20]))
    script, path = Path(__file__).parents[3] / "examples/weekly.py", f"{BIN}:{os.environ['PATH']}:/usr/sbin"
    subprocess.run([sys.executable, script, smol_package, tmp_path], env=os.environ | {"PATH": path}, check=True)


def test_the_first_tuned_version_is_a_canary_beside_the_base(first, second, tmp_path):
    def admin(command, *arguments):
        done = run("lt-admin", command, first.url, *arguments)
        return done.stdout + done.stderr

    base, job = answer(first, first.model), finish(first, start_job(first, chats(4), n_epochs=1, rank=24))
    tuned = answer(first, job.fine_tuned_model)
    assert "that may be the base model" in refused(first, "debut", "promote", model=job.id, canary=0.5)
    change(first, "debut", "promote", model=first.model)
    assert answer(first, "debut") == base != tuned
    assert job.fine_tuned_model in admin("promote", "debut", job.id, "--canary", 0.5)
    wait_until(lambda: {answer(second, "debut", user=f"u{i}") for i in range(20)} == {base, tuned})
    assert ["debut", "1", "2,", "50%"] in map(str.split, admin("names").splitlines())
    assert job.id in admin("jobs")
    assert tuned[0] in admin("models")

    assert "is the base model" in admin("download", "debut", "-o", tmp_path / "live")
    assert "Wrote version 2" in admin("download", "debut", "--version", 2, "-o", tmp_path / "two")
    assert (tmp_path / "two" / WEIGHTS).read_bytes() == (download(first, job, tmp_path / "job") / WEIGHTS).read_bytes()
    assert first.http.get("/v1/backup").status_code == 200
    change(first, "debut", "promote")
    assert change(first, "debut", "rollback")["serving"] == [1]
    wait_until(lambda: answer(second, "debut") == base)
    assert finish(first, start_job(first, chats(4), model="debut", n_epochs=1, rank=2))
    first.http.delete("/v1/names/debut").raise_for_status()
