"""The user's own function that scores a reply: `lt-eval`'s scorer, and GRPO's reward."""

import copy
import importlib.util
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat

from ltserve.host.files import digest
from ltserve.spec.errors import LtserveError

Json = dict[str, Any]

MAX_SCORE = 1e100  # so that sums stay finite too


class _Timeout(BaseException):
    """Not an `Exception`, which the user's code might catch."""


class Scorer:
    def __init__(self, source: str, timeout: float, role: str = "scorer") -> None:
        """Loads FILE.py[:FUNCTION]. The default function is `score`, or for a reward, `reward` if the file has one."""
        file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
        path, self._timeout, self._role = Path(file), timeout, role
        spec = importlib.util.spec_from_file_location("lt_scorer", path)
        if not (spec and spec.loader and path.is_file()):
            raise LtserveError(f"--{role} {source} must be FILE.py or FILE.py:FUNCTION, and the file must exist")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.absolute().parent))  # it may import its neighbours
        with self._guarded(f"loading {path}"):
            spec.loader.exec_module(module)
        name = name or ("reward" if role == "reward" and hasattr(module, "reward") else "score")
        self.digest = digest(path.read_bytes(), name)
        if not callable(function := getattr(module, name, None)):
            raise LtserveError(f"{path} has no function {name!r}; define {name}(line, reply)")
        self._function = function

    def __call__(self, line: Json, reply: Json) -> float:
        with self._guarded(f"the {self._role}"):
            value = self._function(copy.deepcopy(line), reply)  # the other model's reply needs the line unchanged
            if isinstance(value, SupportsFloat) and abs(score := float(value)) < MAX_SCORE:
                return score
        raise LtserveError(f"the {self._role} returned {value!r:.60}; it must return a finite number")

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """Keeps the user's code from setting the exit code, printing into the JSON output or running for ever."""

        def expire(*_: object) -> NoReturn:
            raise _Timeout

        handler, timer = signal.signal(signal.SIGALRM, expire), signal.setitimer(signal.ITIMER_REAL, self._timeout)
        try:
            with redirect_stdout(sys.stderr):
                yield
        except _Timeout:
            remedy = "; raise --timeout" if self._role == "scorer" else ""
            raise LtserveError(f"{what} did not end within {self._timeout:g} s{remedy}") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise LtserveError(f"{what} raised {type(error).__name__}: {error!s:.300}") from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
