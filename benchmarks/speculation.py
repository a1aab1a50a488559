"""Decoding with speculation, beside `--speculate off`. The tokens and log-probabilities must be identical.

Usage: python benchmarks/speculation.py PACKAGE [--draft MODEL --chats FILE [--peer URL]] [--requests FILE]

--chats is a JSON list with an `instruction` and an `input` in each item. --peer is another server that has the same
model and draft model. --requests is a JSONL file of chats, from whose last user message a record is extracted.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from servers import running

Body = dict[str, Any]

FIELDS = "intent", "subject", "location", "time", "quantity"
RECORD = {
    "type": "object",
    "properties": {name: {"type": ["string", "null"]} for name in FIELDS},
    "required": FIELDS,
    "additionalProperties": False,
}


class Reply(NamedTuple):
    scored: list[Any]  # each token with its log-probability
    tokens: int  # after the first
    seconds: float


def decode(url: str, body: Body) -> Reply:
    body = body | {"max_tokens": 128, "stream": True, "stream_options": {"include_usage": True}}
    scored, arrivals, tokens = [], [], 0
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False) as reply:
        for line in reply.raise_for_status().iter_lines():
            event = json.loads(line[6:]) if line.startswith("data: {") else {"choices": []}
            for choice in event["choices"]:
                scored += (choice.get("logprobs") or {}).get("content", [])
                if choice["delta"].get("content") or choice["finish_reason"] or scored:
                    arrivals.append(time.perf_counter())
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return Reply(scored, tokens - 1, arrivals[-1] - arrivals[0])


def compare(name: str, bodies: list[Body], plain: str, speculating: str, peer: str | None = None) -> None:
    """The servers take turns on each request. The peer is not asked for log-probabilities, which would slow it."""
    turns = []
    for body in bodies:
        ours = [decode(url, body | {"logprobs": True}) for url in (plain, speculating)]
        if ours[0].scored != ours[1].scored or not ours[0].scored:
            raise SystemExit(f"speculation changed the reply to {body}")
        turns.append(ours + ([decode(peer, body)] if peer else []))
    without, drafted, *theirs = (
        sum(reply.tokens for reply in replies) / sum(reply.seconds for reply in replies)
        for replies in zip(*turns, strict=True)
    )
    row = f"{name:16} {sum(turn[0].tokens for turn in turns)} tokens; {without:.1f} -> {drafted:.1f} tok/s"
    row += f"; ratio {drafted / without:.2f}" + "".join(f"; peer {r:.1f}, ratio {drafted / r:.2f}" for r in theirs)
    print(row, flush=True)


def spread(items: list[Any], count: int) -> list[Any]:
    return [items[i * len(items) // count] for i in range(count)]


def chat(text: str, **options: Any) -> Body:
    return {"messages": [{"role": "user", "content": text.strip()}], "temperature": 0, **options}


def main(
    package: str, draft: str | None, chats: Path | None, peer: str | None, requests: Path | None, count: int
) -> None:
    with ExitStack() as stack:

        def start(*options: str) -> str:
            return "http://" + stack.enter_context(running(package, "--no-log-requests", *options))[0]

        plain = start()
        if chats:
            speculating = start("--speculate", "auto", *(["--draft-model", draft] if draft else []))
            texts = [f"{item['instruction']}\n{item['input']}" for item in spread(json.loads(chats.read_text()), count)]
            compare("greedy", [chat(text) for text in texts], plain, speculating, peer)
            sampled = [chat(text, temperature=0.7, seed=seed) for seed, text in enumerate(texts)]
            compare("temperature 0.7", sampled, plain, speculating, peer)
        if requests:
            lines = map(json.loads, spread(requests.read_text().splitlines(), count))
            texts = [[each["content"] for each in line["messages"] if each["role"] == "user"][-1] for line in lines]
            schema = {"type": "json_schema", "json_schema": {"name": "record", "schema": RECORD}}
            task = f"Extract the {', '.join(FIELDS)} of this request as JSON, with null for any that it lacks: "
            bodies = [chat(task + text, response_format=schema) for text in texts]
            compare("extraction", bodies, plain, start("--speculate", "auto"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--draft")
    parser.add_argument("--chats", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--requests", type=Path)
    parser.add_argument("--count", type=int, default=20, help="prompts in each case")
    main(**vars(parser.parse_args()))
