"""Throughput of 16 clients on 8 different rank-8 adapters, beside the same clients on the base.

Usage: python benchmarks/adapters.py URL [--rounds 5]      It makes the adapters with eight one-step jobs.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

CLIENTS, ADAPTERS = 16, 8
CASES = {"128 in, 64 out": (128, 64), "8 in, 128 out": (8, 128)}


def make_adapters(client: OpenAI, base: str) -> list[str]:
    line = json.dumps({"prompt": "One", "completion": " two"}).encode()
    file, jobs = client.files.create(file=("one.jsonl", line), purpose="fine-tune"), client.fine_tuning.jobs
    for seed in range(ADAPTERS):
        last = jobs.create(model=base, training_file=file.id, seed=seed, hyperparameters={"n_epochs": 1})
    deadline = time.monotonic() + 600
    while not jobs.retrieve(last.id).finished_at and time.monotonic() < deadline:
        time.sleep(0.2)
    return [job.fine_tuned_model for job in jobs.list(limit=ADAPTERS).data]


def throughput(client: OpenAI, models: list[str], prompt: int, output: int) -> float:
    def ask(i: int) -> int:
        ids, model = random.choices(range(100, 10_000), k=prompt), models[i % len(models)]
        reply = client.completions.create(model=model, prompt=ids, max_tokens=output, extra_body={"ignore_eos": True})
        return reply.usage.total_tokens

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(ask, range(CLIENTS))) / (time.perf_counter() - began)


def main(url: str, rounds: int) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    base = client.models.list().data[0].id
    adapters = make_adapters(client, base)
    throughput(client, adapters, 1, 1)  # fills the slots
    for name, case in CASES.items():
        pairs = [[throughput(client, models, *case) for models in ([base], adapters)] for _ in range(rounds)]
        plain, tuned = map(statistics.median, zip(*pairs, strict=True))
        kept = statistics.median(tuned / plain for plain, tuned in pairs)
        print(f"{name:15} base {plain:.0f} tok/s, adapters {tuned:.0f} tok/s, {kept:.0%} kept")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
