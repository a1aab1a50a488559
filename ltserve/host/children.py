"""Child processes that cannot outlive their parent, however it ends."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

import msgspec

# OpenMP spins for milliseconds by default. Beside another busy process, torch's small ops then take 20 times as long.
SHORT_SPIN_ENV = {"GOMP_SPINCOUNT": "1000"}


def spawn(
    module: str, config: msgspec.Struct, *, stdout: int, env: Mapping[str, str] = {}, fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run `module`, which answers on its standard output. `env` gives defaults for its environment."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, msgspec.json.encode(config).decode()],
        stdin=subprocess.PIPE,  # never written: the system closes it when we are gone
        stdout=stdout,
        pass_fds=fds,
        env={**env, **os.environ},
        process_group=0,  # Ctrl-C reaches us alone, and we decide when the child stops
    )


def begin(on_orphaned: Callable[[], object]) -> int:
    """A child's first call. Returns the descriptor to answer on; whatever else is printed goes to stderr."""
    lifeline, answers = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        on_orphaned()

    threading.Thread(target=watch, daemon=True).start()
    return answers
