"""How `make gpu-check` runs its parts."""

from benchmarks.gpu import parts
from benchmarks.gpu.parts import Part, Progress


def test_a_second_run_goes_on_where_the_first_stopped(tmp_path, monkeypatch):
    def part(name, code, limit=60, needs=None):
        (tmp_path / f"{name}.py").write_text(f"import time\nopen({str(ran)!r}, 'a').write('{name} ')\n{code}")
        return Part(name, [name], limit, needs, {"PYTHONPATH": str(tmp_path)})

    monkeypatch.setattr(parts, "MIN_SECONDS", 2)
    ran, reports = tmp_path / "ran", []
    stages = [
        [part("good", """print('figures {"speed": 2}')""")],
        [part("hung", "time.sleep(60)", limit=2)],
        [part("needy", "", needs="hung")],
        [part("long", f"time.sleep(60 * (open({str(ran)!r}).read().count('long') < 2))")],
        [part("last", "", needs="good")],
    ]
    (first := Progress(tmp_path, "a")).run(stages, 7, lambda: reports.append([*first.ended]))
    assert reports == [["good"], ["good", "hung"]]
    (second := Progress(tmp_path, "a")).run(stages, 60, lambda: None)
    assert ran.read_text().split() == ["good", "hung", "long", "long", "last"]
    assert ([name for name in second.ended if not second.passed(name)], second.figures) == (["hung"], {"speed": 2})
    assert not Progress(tmp_path, "b").ended
