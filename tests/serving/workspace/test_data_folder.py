"""Where a server keeps its data by default, and what it does when that is damaged."""

import asyncio
import logging
import zipfile

import pytest

from ltserve.serving.storage import folders
from ltserve.serving.storage.store import DataStore
from tests.adapters import CONFIG, WEIGHTS, chats, finish, start_job, wait_for
from tests.harness import refusal, run, serving
from tests.serving import wire
from tests.serving.adapters.test_names import answer, change, refused


def test_a_restart_finds_the_files_jobs_adapters_and_names(tiny_package, grid_package, tmp_path):
    home = {"XDG_DATA_HOME": str(tmp_path)}
    with serving(tiny_package, env=home) as server:
        job = finish(server, start_job(server, chats(4), n_epochs=1))
        change(server, "n", "promote", model=job.fine_tuned_model)
        (folder,) = (tmp_path / "ltserve").iterdir()
        assert f"Data folder: {folder}\n" in server.log
    with serving(grid_package, env=home) as server:  # another package of the same base
        assert server.openai.fine_tuning.jobs.retrieve(job.id) == job
        assert server.openai.files.content(job.training_file).read()
        assert answer(server, "n") and answer(server, "n") == answer(server, job.fine_tuned_model)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def test_a_second_server_and_another_base_get_folders_that_last(home):
    first, second, other = (folders.default_store(digest, None) for digest in "aab")
    assert [each.folder.name for each in (first, second, other)] == ["a", "a-2", "b"]
    second._database.close()
    second._lock.close()
    assert folders.default_store("a", None).folder == second.folder


def test_a_home_that_cannot_be_written_falls_back_to_the_cache(home, caplog):
    (home / "home").touch()
    assert folders.default_store("a", None).folder == home / "cache/data/a"
    assert "give --data-dir" in caplog.text


def test_a_folder_that_the_first_release_left_in_the_cache_is_named_and_kept(home, caplog):
    old = DataStore(home / "cache/data/tmpabc")
    with caplog.at_level(logging.WARNING):
        folders.default_store("a", None)
    assert f"--data-dir {old.folder}" in caplog.text
    assert asyncio.run(old.run(lambda: old.execute("SELECT 1 FROM jobs").fetchall())) == []


def test_a_python_program_leaves_nothing_behind(home):
    with folders.temporary_store() as first, folders.temporary_store():
        assert first.folder.exists()
    assert not list(home.glob("cache/scratch/*")) and not (home / "home").exists()


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def test_damage_is_repaired_from_an_intact_copy_or_else_reported(tiny_package, tmp_path):
    data, zipped = tmp_path / "data", tmp_path / "backup.zip"
    with serving(tiny_package, "--data-dir", data, "--max-adapters", 1) as server:
        job, other = (finish(server, start_job(server, chats(4, seed), n_epochs=1)) for seed in range(2))
        digest = change(server, "n", "promote", model=job.fine_tuned_model)["versions"][0]["digest"]
        own, shared, wanted = data / "adapters" / digest, data / "ltserve-names/versions" / digest, answer(server, "n")
        for name in WEIGHTS, CONFIG, "chat_template.jinja":
            assert answer(server, other.fine_tuned_model)  # takes the only slot
            flip(own / name)
            assert answer(server, "n") == wanted
        flip(shared / WEIGHTS)
        zipped.write_bytes(server.http.get("/v1/backup").raise_for_status().content)
        whole = (own / WEIGHTS).read_bytes()
        assert whole == (shared / WEIGHTS).read_bytes()

        for copy in own, shared:
            flip(copy / WEIGHTS)
        assert "is damaged" in server.http.get("/v1/names/n").json()["fault"]
        assert "'n' is damaged" in " ".join(server.http.get("/v1/names").json()["faults"])
        assert (server.status("/health"), server.metric("name_faults") > 0) == (503, True)
        asked = server.http.post(wire.COMPLETIONS, json={"model": "n", "prompt": "Hi"})
        assert "is damaged" in wire.refusal(asked, 503)["message"]
        assert "is damaged" in refused(server, "m", "promote", model=job.fine_tuned_model)
        assert "version 1 of 'n'" in refusal("lt-admin", "backup", server.url, "-o", tmp_path / "bad.zip")
        (shared / WEIGHTS).write_bytes(whole)
        assert (answer(server, "n"), server.status("/health")) == (wanted, 200)

        flip(data / "files" / job.training_file)
        for path in f"/v1/files/{job.training_file}/content", "/v1/backup":
            assert job.training_file in wire.refusal(server.http.get(path), 507)["message"]
        again = server.openai.fine_tuning.jobs.create(model=server.model, training_file=job.training_file)
        assert "is damaged" in wait_for(server, again).error.message

    def restore(name, *damaged):
        """Restores a backup whose zip checksums are valid, as when the damage came before it was taken."""
        with zipfile.ZipFile(zipped) as source, zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
            for member in source.namelist():
                archive.writestr(member, source.read(member)[:-1] + b"?" if member in damaged else source.read(member))
        return run("lt-admin", "restore", tmp_path / "old.zip", "--data-dir", tmp_path / name)

    copies = [str((copy / WEIGHTS).relative_to(data)) for copy in (own, shared)]
    assert restore("repaired", copies[0]).returncode == 0
    assert (tmp_path / "repaired" / copies[0]).read_bytes() == whole
    done = restore("lost", *copies, f"files/{job.training_file}")
    assert done.returncode == 1 and digest in done.stderr and job.training_file in done.stderr
    assert (tmp_path / "lost/ltserve.db").exists()


@pytest.mark.parametrize(("given", "saved"), [("../../x", "x"), ("..\\..\\x.jsonl", "x.jsonl"), ("a/..", None)])
def test_a_download_is_offered_under_a_base_name(tiny_server, given, saved):
    file = tiny_server.openai.files.create(file=(given, b"{}"), purpose="fine-tune")
    header = tiny_server.http.get(f"/v1/files/{file.id}/content").headers["content-disposition"]
    assert header == f'attachment; filename="{saved or file.id}"'
