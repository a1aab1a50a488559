"""Checks a name's history against a simple model, and its folder after a kill at every write."""

import functools
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from ltserve.package.adapter import AdapterFiles
from ltserve.serving.adapters.history import Attribution, History, Origin, Version
from ltserve.serving.adapters.registry import NameRegistry, key_of
from ltserve.serving.storage.records import AdapterRecord
from ltserve.spec.errors import InvalidRequest
from ltserve.spec.request import Adapter

ME = Attribution("me", "")


def version(digest):
    return Version(digest, "base", 8, Origin("source"), ME, 0)


def promote(folder, content):
    files = AdapterFiles(b"{}", content.encode())
    files.write(source := folder / f"source-{content}")
    adapters = [Adapter(files.digest, str(source))]
    NameRegistry(folder).change(
        "n", lambda old: (old or History("n")).promoted(version(files.digest), None, ME), adapters
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_rollback_undoes_the_last_promotion_and_nothing_served_is_forgotten(seed):
    rng, history, undo, canary = random.Random(seed), History("n"), [], None
    for digest in map(str, range(200)):
        match rng.choice(["promote", "canary", "rollback", "rollback", "forget"]):
            case "promote":
                history, canary = history.promoted(version(digest), None, ME), None
                undo.append(digest)
            case "canary" if undo:
                history, canary = history.promoted(version(digest), 0.5, ME), digest
            case "rollback" if canary or len(undo) > 1:
                history, undo, canary = history.rolled_back(None, ME), undo if canary else undo[:-1], None
            case "rollback":
                with pytest.raises(InvalidRequest, match="no earlier version"):
                    history.rolled_back(None, ME)
            case "forget" if undo:
                chosen = rng.choice([each for each in history.versions if not each.forgotten])
                if chosen.digest in (undo[-1], canary):
                    with pytest.raises(InvalidRequest, match="being served"):
                        history.without(chosen.number, ME)
                else:
                    history, undo = history.without(chosen.number, ME), [d for d in undo if d != chosen.digest]
        assert [history.version(number).digest for number in history.trail] == undo
        assert (history.canary and history.version(history.canary).digest) == canary


def test_a_canary_takes_its_share_of_users_and_keeps_them_as_it_grows():
    def chosen(share):
        model = AdapterRecord("n", 0, "old", "base", 8, canary=AdapterRecord("n", 0, "new", "base", 8), share=share)
        return {user for user in map(str, range(4000)) if model.for_user(user).digest == "new"}

    assert len(chosen(0.1)) == pytest.approx(400, abs=60)  # three standard deviations
    assert chosen(0.1) < chosen(0.5) < chosen(1)
    assert len(chosen(1)) == 4000


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: promote(tmp_path, str(number)), range(12)))
    assert sorted(NameRegistry(tmp_path).read(key_of("n")).trail) == list(range(1, 13))


def test_a_copy_has_the_weights_of_a_promotion_made_meanwhile(tmp_path):
    promote(tmp_path, "old")
    contents = iter(NameRegistry(tmp_path).contents())
    assert next(contents).suffix == ".json"
    promote(tmp_path, "new")
    assert {path.parent.name for path in contents} == NameRegistry(tmp_path).read(key_of("n")).digests


def test_a_missing_version_or_a_stray_file_stops_nothing(tmp_path):
    for content in "old", "new":
        promote(tmp_path / "restored", content)
    restored, shared = NameRegistry(tmp_path / "restored"), NameRegistry(tmp_path)
    shutil.rmtree(restored.weights(restored.read(key_of("n")).version(1).digest))
    shared.absorb(restored)
    assert shared.read(key_of("n")).live == 2
    (shared.folder / "versions/.DS_Store").touch()
    shared.change("n", lambda _: History("n"))
    assert not list(shared.folder.glob("versions/*/*"))


KILLED = """
import itertools, os, signal, sys
from pathlib import Path
import filelock
from tests.serving.adapters.test_history import promote

def count(event, arguments):
    if event in ("open", "os.rename", "os.mkdir") and "ltserve-names" in str(arguments[0]) and next(calls) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

for fatal in itertools.count():
    promote(folder := Path(sys.argv[1], f"{fatal:03}"), "old")
    if not os.fork():
        calls = itertools.count()
        sys.addaudithook(count)
        promote(folder, "new")
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def test_a_kill_before_any_file_operation_leaves_the_old_version_or_the_new(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], timeout=120, check=True)
    seen = []
    for folder in sorted(tmp_path.iterdir()):
        history = (registry := NameRegistry(folder)).read(key_of("n"))
        digest = history.version(history.live).digest
        seen.append(AdapterFiles.of(Adapter(digest, str(registry.weights(digest)))).weights)
        promote(folder, "later")  # the lock died with its holder
    assert seen == sorted(seen, reverse=True)
    assert seen.count(b"old") > 8 and seen.count(b"new") > 1


def at(seconds, history):
    return replace(history, written_at=seconds, changes=[replace(each, created_at=seconds) for each in history.changes])


def promoted(*digests):
    return functools.reduce(lambda history, digest: history.promoted(version(digest), None, ME), digests, History("n"))


def trail(history):
    return "".join(history.version(number).digest for number in history.trail)


def test_a_merge_serves_the_later_history_and_keeps_every_version():
    shared, own = promoted(*"ab"), promoted(*"bc").promoted(version("d"), 0.25, ME)
    later = at(1, shared).merged(at(2, own))
    assert (trail(later), later.version(later.canary).digest, later.share) == ("abc", "d", 0.25)
    earlier = at(2, shared).merged(at(1, own))
    assert (trail(earlier), earlier.canary, earlier.digests) == ("ab", None, set("abcd"))
    assert later.merged(at(2, own)) == later
    assert trail(replace(at(1, shared), written_at=9).merged(at(2, own))) == "abc"  # as after a merge, or a `forget`
    assert at(1, shared).merged(at(2, own.without(1, ME))).digests == set("acd")


def test_an_old_backup_brings_back_nothing_that_was_forgotten_or_deleted():
    backup = at(1, promoted(*"ab"))
    assert at(2, backup.without(1, ME)).merged(backup).digests == {"b"}
    assert not backup.deleted().merged(backup).versions
    assert backup.deleted().promoted(version("c"), None, ME).merged(backup).digests == {"c"}
    assert trail(History("n", deleted_at=1).merged(at(2, backup))) == "ab"
