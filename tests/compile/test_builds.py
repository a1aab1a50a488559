"""What the key of a compiled package covers."""

import pytest

import ltserve
from ltserve.compile import builds
from ltserve.spec.options import BuildSpec


@pytest.mark.parametrize("name", ["spec/target.py", "worker/weights.py", "new/folder.py", "kernels/cpu/vec.h"])
def test_a_change_to_any_source_file_compiles_anew(tiny_folder, tmp_path, monkeypatch, name):
    class Compiling(Exception):
        pass

    def compile_to_nowhere(job):
        raise Compiling(job.output)

    def cached_path():
        with pytest.raises(Compiling) as raised:
            builds.get_or_build(BuildSpec(str(tiny_folder), device="cpu"))
        return str(raised.value)

    monkeypatch.setenv("LT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(ltserve, "__file__", str(tmp_path / "ltserve/__init__.py"))
    monkeypatch.setattr(builds, "_run", compile_to_nowhere)
    (source := tmp_path / "ltserve" / name).parent.mkdir(parents=True)
    source.write_text("one")
    first = cached_path()
    assert cached_path() == first
    source.write_text("two")
    second = cached_path()
    source.rename(source.with_stem("moved"))
    assert len({first, second, cached_path()}) == 3
