"""The metrics, and the dashboard and alerts in `deploy/` that use them."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pynvml
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ltserve.host.ports import free_port
from ltserve.monitoring import exposition
from ltserve.profiling import gpus
from ltserve.profiling.ledger import Ledger, MemoryTracker
from ltserve.profiling.snapshot import Snapshot
from tests.adapters import chats, finish, start_job
from tests.checkpoints import random_ids
from tests.harness import refusal, run, serving, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.fixture
def with_gpus(monkeypatch):
    """The samples of a scrape with two fake GPUs, the second of which does not report its utilization."""

    def utilization(index):
        if index:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=75)

    monkeypatch.setattr(gpus, "_count", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda index: SimpleNamespace(used=10 + index, total=80))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    snapshot = Snapshot(1, 0, 5, Ledger.of("front", MemoryTracker().read({})), [], gpus.read())
    return samples(exposition.render("ltserve", snapshot, {}).decode())


def test_gpus_are_reported_as_far_as_their_driver_tells(with_gpus):
    assert {(s.name, s.labels["device"], s.value) for s in with_gpus if s.labels["device"] != "cpu"} == {
        ("ltserve:memory_capacity_bytes", "cuda:0", 80),
        ("ltserve:memory_capacity_bytes", "cuda:1", 80),
        ("ltserve:gpu_memory_used_bytes", "cuda:0", 10),
        ("ltserve:gpu_memory_used_bytes", "cuda:1", 11),
        ("ltserve:gpu_utilization", "cuda:0", 0.75),
    }


def test_the_dashboard_and_the_alerts_name_only_metrics_that_exist(tiny_server, with_gpus):
    served = {sample.name for sample in (*samples(tiny_server.http.get("/metrics").text), *with_gpus)}
    named = {name for path in DEPLOY.glob("*.*") for name in re.findall(r"ltserve:\w+", path.read_text())}
    assert len(named) > 20
    assert named - served == set()
    assert "VRAM" in PANELS[0]["title"]


def test_the_manual_says_what_to_do_about_each_alert():
    texts = DEPLOY / "alerts.yml", DEPLOY.parent / "docs/guides/operations.md"
    defined, explained = (set(re.findall(r"Ltserve\w+", path.read_text())) for path in texts)
    assert defined == explained != set()


def test_every_rank_has_a_ledger_that_adds_up_to_the_systems_count(grid_package):
    with serving(grid_package, "--metrics-prefix", "vllm") as server:
        server.complete(random_ids(1000), max_tokens=1)
        # A scrape waits only briefly for the ranks' readings, and goes without them if they are late.
        found = samples(wait_until(lambda: 'rank="3"' in (text := server.http.get("/metrics").text) and text))
        processes = {"front": psutil.Process(server.process.pid)} | dict(zip("0123", server.workers(), strict=True))
        assert all(sample.name.startswith("vllm:") for sample in found)
        for rank, process in processes.items():
            held = {
                s.labels["purpose"]: s.value
                for s in found
                if s.name == "vllm:memory_bytes" and s.labels["rank"] == rank
            }
            # Other tests' processes come and go, and each changes our share of the libraries.
            assert sum(held.values()) == pytest.approx(process.memory_full_info().pss, abs=25 << 20)
            assert abs(held["unaccounted"]) < 0.05 * sum(held.values())
            assert (held["kv_in_use"], held["kv_cached"]) == (0, 0 if rank == "front" else 31 * 2 * 32 * 32 * 2)
            assert (held["communication"] > 0) == (rank != "front")


@pytest.mark.slow
def test_a_live_server_is_profiled_with_its_key(tiny_package):
    with serving(tiny_package, "--api-key", "user", "--admin-key", "admin") as server:
        assert "403" in refusal("lt-profile", server.url, "--api-key", "user")
        done = run("lt-profile", server.url, "--admin-key", "admin", "--seconds", 0)
        assert re.search(r"weights +6 +0", done.stdout), done.stdout + done.stderr
    assert "/profile failed" in refusal("lt-profile", server.url)


@pytest.mark.slow
def test_prometheus_scrapes_the_server_and_every_panel_has_data(tiny_server, tmp_path):
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus.yml"], check=True, timeout=60)
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    config = (DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1:8000", tiny_server.url.removeprefix("http://"))
    (tmp_path / "prometheus.yml").write_text(config.replace("scrape_interval: 5s", "scrape_interval: 1s"))
    address = f"127.0.0.1:{free_port()}"
    flags = (
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    )

    def query(expression):
        expression = expression.replace("$instance", ".*").replace("$__rate_interval", "1m")
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
        except httpx.TransportError:
            return []
        found = reply.json()["data"]["result"] if reply.is_success else []
        return [each["value"][1] for each in found if each["value"][1] != "NaN"]

    with subprocess.Popen(["prometheus", *flags]) as prometheus:
        try:
            wait_until(lambda: query('up{job="ltserve"} == 1'), 60)
            tiny_server.complete("Hi", max_tokens=20, ignore_eos=True)
            finish(tiny_server, start_job(tiny_server, chats(8), n_epochs=1))
            wait_until(lambda: query("ltserve:training_steps_total > 0"))
            ours = [target["expr"] for panel in PANELS if "GPU" not in panel["title"] for target in panel["targets"]]
            assert [expression for expression in ours if not query(expression)] == []
            assert query('ALERTS{severity="critical"}') == []
        finally:
            prometheus.kill()
