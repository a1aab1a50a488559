"""Three replicas of one job on this host, on loopback. One is killed, and started again once the others have gone on.

Usage: python examples/replicas.py MODEL TRAIN.jsonl DIR [lt-tune's options]      It needs the extra [ft].
"""

import csv
import hashlib
import queue
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

BIN = Path(sys.executable).parent
NAMES = "a", "b", "c"
PATIENCE = 900  # seconds


class Cluster:
    def __init__(self, command, folder, stack):
        self._command, self._folder, self._stack, self._heard = command, folder, stack, queue.Queue()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        lighthouse = BIN / "torchft_lighthouse", "--bind", self._address, "--min_replicas", "2"
        self._run(lighthouse, stderr=subprocess.DEVNULL)

    def start(self, name):
        options = "-o", self._folder / name, "--lighthouse", self._address, "--threads", "1"
        process = self._run([*self._command, *options], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        threading.Thread(target=self._listen, args=(name, process), daemon=True).start()
        return process

    def wait_for(self, pattern):
        while not re.search(pattern, line := self._heard.get(timeout=PATIENCE)):
            if "error: " in line:
                sys.exit("A replica failed")

    def _listen(self, name, process):
        for line in process.stdout:
            print(line := f"{name}: {line.rstrip()}\n", end="", flush=True)
            self._heard.put(line)

    def _run(self, argv, **streams):
        process = subprocess.Popen(argv, **streams)
        self._stack.callback(process.kill)
        return process


def main(model, data, folder, *options):
    with ExitStack() as stack:
        cluster = Cluster([BIN / "lt-tune", model, "--data", data, *options], Path(folder), stack)
        replicas = [cluster.start(name) for name in NAMES]
        cluster.wait_for(r"c: Replicas .*: 3")
        cluster.wait_for(r"c: Step")
        replicas[2].kill()
        killed = time.monotonic()
        cluster.wait_for(r"Replicas .*: 2")
        print(f"The others went on {time.monotonic() - killed:.1f} s after c was killed")
        replicas[2] = cluster.start("c")
        cluster.wait_for(r"c: Healed")
        if any(replica.wait(PATIENCE) for replica in replicas):
            sys.exit("A replica failed")

    digests = set()
    for name in NAMES:
        (weights,) = Path(folder, name).glob("*model.safetensors")
        with Path(folder, name, "metrics.csv").open() as file:
            steps = [int(row["step"]) for row in csv.DictReader(file) if row["train_loss"]]
        if steps != list(range(1, len(steps) + 1)):
            sys.exit(f"{name} missed or repeated a step")
        digests.add(digest := hashlib.sha256(weights.read_bytes()).hexdigest())
        print(f"{name}: {len(steps)} steps, each once; weights {digest[:16]}")
    if len(digests) > 1:
        sys.exit("The weights differ")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
