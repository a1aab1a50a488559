import gc
import os
import signal
import sys
import threading
import traceback

import msgspec

from ltserve.host import children
from ltserve.host.files import remove_temporaries
from ltserve.spec.distributed import RankJob
from ltserve.spec.errors import LtserveError
from ltserve.spec.step import FatalError


def _end() -> None:
    """Exits at once, since an orderly exit would join threads that may be waiting for a peer."""
    remove_temporaries()
    os._exit(0)


def main() -> None:
    job = msgspec.json.decode(sys.argv[1], type=RankJob)
    if job.rendezvous.rank if job.rendezvous else int(os.environ["RANK"]):  # rank 0 stops the others, at a resume point
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    answers = children.begin(on_orphaned=_end)
    gc.disable()  # collections find nothing in torch's import, and slow it by a fifth
    from ltserve.finetuning.ranks.lead import run

    gc.freeze()
    gc.enable()
    answer: str | FatalError
    try:
        answer = run(job)
    except (LtserveError, OSError) as error:
        answer = FatalError(str(error))
    except Exception as error:
        if not _is_lost_peer(error):
            traceback.print_exc()
        answer = FatalError(f"a rank failed: {type(error).__name__}: {error!s:.500}")
    with os.fdopen(answers, "wb") as file:
        file.write(msgspec.json.encode(answer))
    threading.Event().wait()  # until the launcher kills all ranks, or the peers would report this one's exit


def _is_lost_peer(error: Exception) -> bool:
    return "gloo/transport" in str(error) or type(error).__name__.startswith("Dist")


main()
