"""The verdict of `lt-profile`, its exit code and the figures that it prints agree."""

import itertools
import json
import re
from collections import Counter

import pytest
from msgspec.structs import replace

from ltserve.cli.profile import lt_profile
from ltserve.compile import builds, outline
from ltserve.host import limits
from ltserve.profiling import distributed, forecast
from ltserve.profiling.forecast import Workload
from ltserve.profiling.recording import Process, Recording
from ltserve.profiling.report import Report
from ltserve.spec.layout import DataParallelism
from ltserve.spec.options import BuildSpec, EngineOptions
from tests.profiling.test_plan import config_only

MIB, GIB = 1 << 20, 1 << 30
SMALL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 16}
SERVING = [Workload(*each, 8) for each in itertools.product((1, 64), (33, 8192), (0, 200), (None, 2048))]
JOBS = [
    Workload(0, 0, 0, 512, 8, DataParallelism(dp, cp, shard), full)
    for dp, cp, shard in ((1, 1, None), (2, 1, "weights"), (1, 2, "optimizer"))
    for full in (False, True)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("small"), **SMALL, vocab_size=8192)


def plan_of(shape, options, work):
    options = replace(options, max_adapters=work.adapters or None)
    return (distributed if work.parallelism else forecast).forecast(shape, options, work)


def figures(pattern, text):
    return [[int(number.replace(",", "")) for number in match] for match in re.findall(pattern, text)]


def says_it_fits(text):
    """The verdict in a report's text, once it is found to agree with the figures there."""
    assert ("It fits" in text) != ("It does not fit" in text), text
    peaks = figures(r"([\d,]+) of ([\d,]+) MiB", text)
    assert peaks, text
    assert all(peak <= limit for peak, limit in peaks) == ("It fits" in text), text
    for needed, given in figures(r"needs (\d+)MiB.*?(?:has|have) (\d+)MiB", text):
        assert needed > given, text
    for room, taken in figures(r"KV of ([\d,]+) tokens, and the requests take ([\d,]+)", text):
        assert room < taken if "the KV pool holds" in text else room >= taken or "It does not fit" in text, text
    return "It fits" in text


def checked_verdict(shape, options, work):
    report = Report.of(plan := plan_of(shape, options, work), None)
    assert report.fits == says_it_fits("\n".join(report.verdict())) == (plan.peak <= plan.limit) == (not plan.fault)
    assert 0 <= plan.limit <= plan.memory
    totals = [int(cell.replace(",", "")) for cell in next(report.tables()).footer[1:]]
    assert (sum if plan.device == "cpu" else max)(totals) == pytest.approx(plan.peak / MIB, abs=len(totals) / 2)
    return report.fits


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}], ids=["one rank", "four ranks"])
def test_the_figures_agree_with_the_verdict_over_a_grid(folder, device, layout, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 3 * GIB)
    shape, verdicts = outline.shape_of(BuildSpec(str(folder), device=device, **layout)), Counter()
    memories = [400 * MIB, GIB, 2 * GIB, 40 * GIB] + [None] * (device == "cpu")
    for memory, training, host, work in itertools.product(memories, (None, MIB, 3 * GIB), (0, GIB), SERVING + JOBS):
        options = EngineOptions(memory=memory, train_memory=training, host_memory=host)
        verdicts[bool(work.parallelism), checked_verdict(shape, options, work)] += 1
    assert len(verdicts) == 4  # both verdicts were seen, for servers and for jobs

    # The bisection ends one byte to either side of fitting, where rounding could hide the difference.
    for training, work in itertools.product((None, 8 * GIB), (SERVING[0], SERVING[-1], JOBS[0], JOBS[-1])):
        low, high = 1, 64 * GIB
        while high - low > 1:
            options = EngineOptions(memory=(middle := (low + high) // 2), train_memory=training)
            low, high = (low, middle) if checked_verdict(shape, options, work) else (middle, high)
        assert high < 64 * GIB


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({"memory": GIB, "full": True, "train_tokens": 512, "train_memory": 3 * GIB}, False),
        ({"memory": 4 * GIB, "full": True, "train_tokens": 512, "train_memory": 3 * GIB}, True),
        ({"memory": 4 * GIB, "max_model_len": 512, "train_tokens": 512, "train_memory": MIB}, False),
        ({"memory": 4 * GIB, "max_model_len": 512, "train_memory": 4 * GIB, "device": "cuda"}, False),
        ({"memory": 4 * GIB, "max_model_len": 512, "device": "cuda"}, True),
    ],
)
def test_the_exit_code_and_every_output_agree(folder, options, fits, tmp_path, capsys, monkeypatch):
    # The shapes are made in this process, which spares an import of torch for each.
    monkeypatch.setattr(builds, "outline", lambda specs: list(map(outline.shape_of, specs)))

    def output(**format):
        if fits:
            lt_profile(str(folder), **options, **format)
        else:
            with pytest.raises(SystemExit, match="1"):
                lt_profile(str(folder), **options, **format)
        return capsys.readouterr().out

    assert says_it_fits(output(html=tmp_path / "report.html")) == fits
    assert says_it_fits((tmp_path / "report.html").read_text()) == fits
    report = json.loads(output(json=True))
    assert report["fits"] == (report["plan"]["peak"] <= report["plan"]["limit"]) == fits


@pytest.mark.parametrize(("device", "most"), [("cpu", 2 * GIB), ("cuda", 4 * GIB)])
@pytest.mark.parametrize("excess", [0, 1])
def test_a_measurement_over_the_memory_overrules_the_plan(folder, device, most, excess):
    shape = outline.shape_of(BuildSpec(str(folder), device=device))
    plan = plan_of(shape, EngineOptions(memory=4 * GIB), JOBS[2])
    ranks = {name: Process({"unaccounted": 0}, {}, most, most + excess) for name in plan.processes}
    report = Report.of(plan, Recording(plan.memory, 2 * (most + excess), ranks))
    assert not plan.fault
    assert report.fits == says_it_fits("\n".join(report.verdict())) == (not excess)
