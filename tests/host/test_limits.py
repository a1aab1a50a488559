import psutil
import pytest

from ltserve.host import limits

V1 = "5:memory:/pod/app\n4:cpu,cpuacct:/pod/app\n1:name=systemd:/\n"


def machine(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(48), raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "350000 100000\n", "memory.max": "1000\n"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000\n", "memory.max": "1000\n"}, 1),
        (
            "0::/pod/app\n",
            {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000", "pod/memory.max": "1000"},
            4,
        ),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
            },
            2,
        ),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/pod/memory.limit_in_bytes": "1000",
            },
            48,
        ),
    ],
)
def test_the_tightest_limit_above_us_counts(tmp_path, membership, files, cores):
    root = machine(tmp_path, membership, files)
    assert (limits.cores(root), limits.memory(root)) == (cores, 1000)


def test_without_control_groups_the_host_counts(tmp_path):
    assert (limits.cores(tmp_path), limits.memory(tmp_path)) == (48, psutil.virtual_memory().total)
