import os
import signal
import sys
import warnings

import msgspec

from ltserve.host import children
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildJob, CheckJob
from ltserve.spec.step import Refusal

MAX_MESSAGE = 8000  # fits a pipe, which is read only after we have ended


def main() -> None:
    # The group holds the C++ compilers too. We leave by an exception, so that drafts and scratch folders are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    answers = children.begin(on_orphaned=lambda: os.killpg(0, signal.SIGTERM))
    warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own calls
    from ltserve.compile.build import run
    from ltserve.compile.quality import check

    answer: str | Refusal
    try:
        job = msgspec.json.decode(sys.argv[1], type=BuildJob | CheckJob)
        answer = run(job) if isinstance(job, BuildJob) else check(job)
    except (LtserveError, OSError) as error:
        answer = Refusal(str(error)[:MAX_MESSAGE])
    with os.fdopen(answers, "wb") as file:
        file.write(msgspec.json.encode(answer))


main()
