"""Live requests' time to first token, alone and while a batch of 1,000 lines runs, and the batch's own speed.

Usage: python benchmarks/batches.py MODEL.pt2      On an idle machine.
"""

import json
import random
import statistics
import sys
import time

import httpx
from servers import running

LINES, PROBES = 1000, 60
WORDS = "river stone cloud music garden window silver market winter doctor letter forest".split()  # noqa: SIM905


def question(words: int) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": " ".join(random.choices(WORDS, k=words))}], "ignore_eos": True}


def first_token(client: httpx.Client, words: int) -> float:
    """The median time to first token, in milliseconds, of requests that come one at a time."""
    waits = []
    for _ in range(PROBES):
        time.sleep(random.uniform(0.02, 0.1))
        body, began = question(words) | {"max_tokens": 8, "stream": True}, time.perf_counter()
        with client.stream("POST", "/v1/chat/completions", json=body) as reply:
            waits.append(min(time.perf_counter() for _ in reply.iter_lines()) - began)
    return 1000 * statistics.median(waits)


def main(package: str) -> None:
    with (
        running(package) as (address, _),
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
    ):
        alone = {words: first_token(client, words) for words in (4, 100)}
        for words, before in alone.items():
            lines = (
                {
                    "custom_id": str(i),
                    "method": "POST",
                    "url": "/v1/chat/completions",
                    "body": question(100) | {"max_tokens": 32},
                }
                for i in range(LINES)
            )
            upload = {"file": ("in.jsonl", "\n".join(map(json.dumps, lines)))}
            file = client.post("/v1/files", data={"purpose": "batch"}, files=upload).json()
            request = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions", "completion_window": "24h"}
            batch, began = f"/v1/batches/{client.post('/v1/batches', json=request).json()['id']}", time.perf_counter()
            during = first_token(client, words)
            done, busy = client.get(batch).json()["request_counts"]["completed"], time.perf_counter()
            print(f"{words:3} words: {before:.1f} ms alone, {during:.1f} ms beside the batch, {during / before:.2f}x")
            time.sleep(30)
            later = client.post(f"{batch}/cancel").json()["request_counts"]["completed"] - done
            print(f"  {done / (busy - began):.1f} lines a second meanwhile, and then {later / 30:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
