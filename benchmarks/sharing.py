"""What a job and a continuous stream cost each other, and how often the tuned model then answers exactly right.

Usage: python benchmarks/sharing.py URL TRAIN.jsonl TEST.jsonl      Chats that end in an answer.
"""

import argparse
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from openai import OpenAI

IDLE_SECONDS, JOB_SECONDS = 10, 3600


def accuracy(client: OpenAI, model: str, test: Path) -> float:
    def is_correct(line: str) -> bool:
        *prompt, answer = json.loads(line)["messages"]
        reply = client.chat.completions.create(model=model, messages=prompt, temperature=0, max_tokens=16)
        return reply.choices[0].message.content.strip() == answer["content"]

    with ThreadPoolExecutor(16) as pool:
        return statistics.mean(pool.map(is_correct, test.read_text(encoding="utf-8").splitlines()))


def stream(client: OpenAI, model: str, stop: threading.Event) -> list[float]:
    """Streams replies until `stop` is set, and returns the gaps between tokens in seconds."""
    gaps, messages = [], [{"role": "user", "content": "Tell me a long story."}]
    while not stop.is_set():
        chunks = client.chat.completions.create(
            model=model, messages=messages, max_tokens=256, stream=True, extra_body={"ignore_eos": True}
        )
        times = [time.perf_counter() for chunk in chunks if chunk.choices[0].delta.content and not stop.is_set()]
        gaps += (later - earlier for earlier, later in pairwise(times))
    return gaps


def tune(client: OpenAI, model: str, train: Path) -> tuple[str, float]:
    """Runs a job, and returns the tuned model's name and the training speed in tokens a second."""
    file, jobs = client.files.create(file=train, purpose="fine-tune"), client.fine_tuning.jobs
    job = jobs.create(model=model, training_file=file.id, seed=0, hyperparameters={"n_epochs": 1})
    while not (job := jobs.retrieve(job.id)).finished_at and time.time() < job.created_at + JOB_SECONDS:
        time.sleep(0.5)
    if not job.fine_tuned_model:
        raise SystemExit(f"the job is {job.status}: {job.error}")
    seconds = sum(event.data.get("seconds", 0) for event in jobs.list_events(job.id, limit=1000))
    return job.fine_tuned_model, job.trained_tokens / seconds


def main(url: str, train: Path, test: Path) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    base = client.models.list().data[0].id
    _, solo = tune(client, base, train)
    threading.Timer(IDLE_SECONDS, (stop := threading.Event()).set).start()
    idle = stream(client, base, stop)
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream, client, base, stop := threading.Event())
        try:
            tuned, shared = tune(client, base, train)
        finally:
            stop.set()
    busy = streaming.result()
    rates = [len(gaps) / sum(gaps) for gaps in (idle, busy)]
    median, p99 = statistics.median(idle), statistics.quantiles(busy, n=100)[-1]
    print(f"job       {solo:.0f} -> {shared:.0f} tok/s, {shared / solo:.0%} kept")
    print(f"stream    {rates[0]:.0f} -> {rates[1]:.0f} tok/s, {rates[1] / rates[0]:.0%} kept")
    print(f"gap       p99 {p99 * 1e3:.1f} ms, {p99 / median:.1f}x the idle median; longest {max(busy) * 1e3:.0f} ms")
    print(f"accuracy  {accuracy(client, base, test):.1%} -> {accuracy(client, tuned, test):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    main(**vars(parser.parse_args()))
