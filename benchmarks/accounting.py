"""What reading the ledger costs a busy server: python benchmarks/accounting.py PACKAGE

One reading a second costs too little to see among the noise. So the server is read as fast as it answers, and the time
that a stream loses is divided by the number of readings.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from servers import running

ROUNDS, TOKENS = 20, 50


def stream(client: httpx.Client, *, read: bool) -> tuple[float, int]:
    """Runs one completion, and returns its seconds and how many readings were taken meanwhile."""
    began, readings = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        body = {"model": "m", "prompt": [100], "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
        reply = pool.submit(client.post, "/v1/completions", json=body)
        while read and not reply.done():
            client.get("/profile").raise_for_status()
            readings += 1
        reply.result().raise_for_status()
    return time.perf_counter() - began, readings


def main(package: str) -> None:
    with running(package) as (address, _), httpx.Client(base_url=f"http://{address}", timeout=120) as client:
        pairs = [(stream(client, read=False), stream(client, read=True)) for _ in range(ROUNDS)]
    cost = statistics.median((loaded - alone) / readings for (alone, _), (loaded, readings) in pairs)
    print(f"A reading costs a stream {cost * 1e3:.1f} ms: {cost / 5:.2%} at one scrape in 5 s")


if __name__ == "__main__":
    main(sys.argv[1])
