"""How many sampled replies under each JSON schema end and validate, and what a grammar costs in speed.

Usage: python benchmarks/structured.py MODEL.pt2 SCHEMA.json...      On an idle machine.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import jsonschema
from servers import running

SAMPLES, TOKENS, ROUNDS = 20, 128, 15
PERSON = {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
PERSON |= {"city": {"type": "string", "maxLength": 20}, "married": {"type": "boolean"}}
PEOPLE = {  # too many to finish, so that both sides make the same number of tokens
    "type": "array",
    "minItems": 30,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}


def chat(client: httpx.Client, text: str, schema: dict[str, Any] | None, **options: Any) -> dict[str, Any]:
    format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}} if schema else None
    body = {"messages": [{"role": "user", "content": text}], "response_format": format, **options}
    return client.post("/v1/chat/completions", json=body).json()


def sample(client: httpx.Client, path: Path) -> str:
    schema = json.loads(path.read_text())
    reply = chat(
        client, f"Write a short {path.stem} file in JSON.", schema, n=SAMPLES, seed=0, temperature=1, max_tokens=1024
    )
    if "error" in reply:
        return f"refused: {reply['error']['message']}"
    ended = [json.loads(each["message"]["content"]) for each in reply["choices"] if each["finish_reason"] == "stop"]
    valid = sum(map(jsonschema.validators.validator_for(schema)(schema).is_valid, ended))
    return f"{len(ended)} of {SAMPLES} end, and {valid} of those validate; {reply['usage']['completion_tokens']} tokens"


def speed(client: httpx.Client, clients: int, seed: int, schema: dict[str, Any] | None) -> float:
    def one(i: int) -> int:
        options = {"max_tokens": TOKENS, "seed": seed * clients + i, "temperature": 0.7, "ignore_eos": not schema}
        return chat(client, "List thirty people in JSON.", schema, **options)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        return sum(pool.map(one, range(clients))) / (time.perf_counter() - began)


def main(package: str, schemas: list[Path]) -> None:
    with (
        running(package) as (address, _),
        httpx.Client(base_url=f"http://{address}", timeout=600, trust_env=False) as client,
    ):
        for path in schemas:
            print(f"{path.stem:20} {sample(client, path)}", flush=True)
        for clients in 1, 16:
            rounds = [(speed(client, clients, i, None), speed(client, clients, i, PEOPLE)) for i in range(1 + ROUNDS)][
                1:
            ]
            free, held = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(b / a for a, b in rounds)
            print(
                f"{clients:2} clients: {free:.0f} tokens/s free, {held:.0f} constrained; the median pair is {ratio:.2f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("schemas", type=Path, nargs="*")
    main(**vars(parser.parse_args()))
