import gc
import os
import signal
import sys
import warnings

import msgspec

from ltserve.host import children, files
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildJob, CheckJob, ExportJob, OutlineJob
from ltserve.spec.step import FatalError

MAX_MESSAGE = 8000  # fits in a pipe's buffer, since the parent reads only after this process exits


def main() -> None:
    signal.signal(signal.SIGTERM, _abandon)
    answers = children.begin(on_orphaned=lambda: os.killpg(0, signal.SIGTERM))  # ends the C++ compilers too
    warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own calls
    gc.set_threshold(100_000)  # importing and tracing make millions of objects that live on
    answer: str | FatalError
    try:
        answer = _do(msgspec.json.decode(sys.argv[1], type=BuildJob | CheckJob | ExportJob | OutlineJob))
    except (LtserveError, OSError) as error:
        answer = FatalError(str(error)[:MAX_MESSAGE])
    with os.fdopen(answers, "wb") as file:
        file.write(msgspec.json.encode(answer))


def _abandon(*_: object) -> None:
    """Exits directly, because torch's C++ calls back into Python and would turn an exception into its own error."""
    files.remove_temporaries()
    os._exit(1)


def _do(job: BuildJob | CheckJob | ExportJob | OutlineJob) -> str:
    if isinstance(job, OutlineJob):
        from ltserve.compile import outline  # imported alone, to skip Inductor's slow import

        return outline.run(job)
    if isinstance(job, ExportJob):
        from ltserve.compile import merged_checkpoint

        return merged_checkpoint.run(job)
    from ltserve.compile import build, quality

    return build.run(job) if isinstance(job, BuildJob) else quality.check(job)


main()
