import contextlib
import gc
import os
import signal
import socket
import sys
import traceback

import msgspec

from ltserve.host import children
from ltserve.spec.step import WorkerSpec


def main() -> None:
    # A service manager signals every process at once, and the front process needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = socket.socket(fileno=children.begin(on_orphaned=lambda: os._exit(1)))
    gc.disable()  # until the model is loaded: collections find nothing in torch's import, and slow it by a fifth
    from ltserve.worker.loop import serve

    try:
        with contextlib.suppress(ConnectionError, SystemExit):
            serve(msgspec.json.decode(sys.argv[1], type=WorkerSpec), channel)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # an orderly exit would join threads that may be waiting for a peer


main()
