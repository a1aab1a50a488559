"""Tunes a running server's model on tool calls, and counts the right ones on lines that it has not seen.

Usage: python examples/tune_tools.py http://127.0.0.1:8000 CALLS.jsonl [--train 80]
"""

import argparse
import json
import random
import time
from pathlib import Path

from openai import OpenAI


def score(client, model, examples):
    formed = right = 0
    for example in examples:
        *messages, answer = example["messages"]
        reply = client.chat.completions.create(
            model=model, messages=messages, tools=example["tools"], tool_choice="auto", temperature=0, max_tokens=150
        ).choices[0]
        if reply.finish_reason == "tool_calls":
            calls = [call.function for call in reply.message.tool_calls]
            formed += all(isinstance(json.loads(call.arguments), dict) for call in calls)
            right += [call.name for call in calls] == [call["function"]["name"] for call in answer["tool_calls"]]
    print(f"{model}: of {len(examples)}, {formed} are well-formed calls, and {right} pick the right function")


def main(url, data, train):
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    lines = [line for line in data.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    random.Random(0).shuffle(lines)
    base, held_out = client.models.list().data[0].id, [json.loads(line) for line in lines[train:]]
    score(client, base, held_out)

    file = client.files.create(file=("train.jsonl", "\n".join(lines[:train]).encode()), purpose="fine-tune")
    job = client.fine_tuning.jobs.create(model=base, training_file=file.id, seed=0)
    while not (job := client.fine_tuning.jobs.retrieve(job.id)).finished_at:
        time.sleep(2)
    if job.status != "succeeded":
        raise SystemExit(f"The job is {job.status}: {job.error}")
    print(f"Tuned in {job.finished_at - job.created_at} s")
    score(client, job.fine_tuned_model, held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("data", type=Path)
    parser.add_argument("--train", type=int, default=80, help="lines to tune on")
    main(**vars(parser.parse_args()))
