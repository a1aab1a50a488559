"""A server for a benchmark's duration."""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def running(package: str, *options: str) -> Iterator[tuple[str, str]]:
    """Runs `lt-serve`, and yields its HTTP and gRPC addresses. The model is named `m`.

    It does not speculate unless the options say so, as the peers do not.
    """
    command = [Path(sys.executable).with_name("lt-serve"), package, "--port", "0", "--grpc-port", "0"]
    command += ["--served-model-name", "m", "--speculate", "off", *options]
    with (
        tempfile.TemporaryDirectory() as data,
        subprocess.Popen([*command, "--data-dir", data], stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            for line in process.stderr:
                if found := re.search(r"http://(\S+), and gRPC at (\S+)", line):
                    yield found[1], found[2]
                    return
            sys.exit(f"lt-serve did not start: {line}")
        finally:
            process.terminate()
