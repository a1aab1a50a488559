import asyncio
import os
import subprocess
import sys

import pytest

from ltserve.host.mounts import Mount
from ltserve.spec.errors import StorageFailed
from tests.harness import wait_until


def test_a_call_that_hangs_has_a_deadline_and_later_ones_fail_at_once_until_it_returns(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    mount, started = Mount(tmp_path, seconds=0.2), []
    for work in pipe.read_bytes, lambda: started.append(True):
        with pytest.raises(StorageFailed, match="has not answered"):
            asyncio.run(mount.run(work))
    assert not started
    pipe.write_bytes(b"")
    wait_until(mount._overdue.done)
    assert mount.call(tmp_path.is_dir)
    with pytest.raises(StorageFailed, match="No such file"):
        mount.call((tmp_path / "absent").read_bytes)


def test_a_call_that_hangs_does_not_keep_the_process_from_ending(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    program = "from ltserve.host.mounts import *; Mount(Path(), 0.1).call(Path('pipe').read_bytes)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "has not answered" in done.stderr
