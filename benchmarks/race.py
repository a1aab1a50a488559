"""ltserve beside other OpenAI-style servers, in turns, on the same text. Each case is compared with its best peer.

Usage: python benchmarks/race.py PACKAGE TEXT PEER_URL... [--rounds 3] [--cases decode prefill ...]
Start the peers on the same model and number of threads, without speculation. Nothing else may run meanwhile.
"""

import argparse
import json
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import tokenizers
from decode import active_bytes, bandwidth
from servers import running

from ltserve.package.reader import Package


@dataclass(frozen=True)
class Case:
    prompt: int  # tokens
    output: int
    clients: int = 1

    @property
    def decodes(self) -> bool:
        return self.clients == 1 and self.output > 1


CASES = {
    "decode": Case(16, 128),
    "prefill": Case(512, 1),
    "decode-2k": Case(2000, 48),
    "decode-8k": Case(8000, 48),
    "16-clients": Case(128, 64, clients=16),
}


def complete(url: str, prompt: str, output: int) -> tuple[int, float, float]:
    """Returns the prompt's tokens, and the seconds until the first new token and until the last."""
    with httpx.Client(base_url=url, timeout=3600, trust_env=False) as client:
        model = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]
        body = {"model": model, "prompt": prompt, "max_tokens": output, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        began, arrivals, usage = time.perf_counter(), [], {}
        with client.stream("POST", "/v1/completions", json=body) as reply:
            events = (json.loads(line[6:]) for line in reply.raise_for_status().iter_lines() if line[:7] == "data: {")
            for event in events:
                arrivals += [time.perf_counter() - began] * bool(event["choices"])
                usage = event.get("usage") or usage
    if usage.get("completion_tokens") != output:
        raise SystemExit(f"{url} was asked for {output} tokens, and reported {usage}")
    return usage["prompt_tokens"], arrivals[0], arrivals[-1]


def rate(url: str, case: Case, prompts: list[str]) -> float:
    """Tokens per second: in decoding those after the first, and otherwise all of them."""
    with ThreadPoolExecutor(case.clients) as pool:  # a new start defeats any prefix cache
        replies = list(pool.map(lambda text: complete(url, f"{secrets.token_hex(3)} {text}", case.output), prompts))
    if case.decodes:
        ((_, first, last),) = replies
        return (case.output - 1) / (last - first)
    return sum(tokens + case.output for tokens, *_ in replies) / max(last for *_, last in replies)


def main(package: Path, text: Path, peers: list[str], rounds: int, cases: list[str], speculate: str) -> None:
    opened = Package.open(package)
    tokenizer = tokenizers.Tokenizer.from_buffer(opened.text_files()["tokenizer.json"])
    ids, native = tokenizer.encode(text.read_text()[:200_000], add_special_tokens=False).ids, opened.native()
    with running(str(package), "--no-log-requests", "--max-adapters", "0", "--speculate", speculate) as (address, _):
        urls = [f"http://{address}", *peers]
        for url in urls:
            complete(url, "Hello", 8)
        for name, case in ((name, CASES[name]) for name in cases):
            limits, runs = [], []
            for turn in range(rounds):
                starts = (997 * turn + case.prompt * client for client in range(case.clients))
                prompts = [tokenizer.decode(ids[start : start + case.prompt - 6]) for start in starts]
                limits += [bandwidth()] if case.decodes else []
                runs.append([rate(url, case, prompts) for url in urls])
            ours, *theirs = map(statistics.median, zip(*runs, strict=True))
            row = f"{name:10} {ours:7.1f} tok/s; peers {', '.join(f'{each:.1f}' for each in theirs)}"
            row += f"; ratio {ours / max(theirs):.2f}" if theirs else ""
            if limits:
                read = active_bytes(opened) + (case.prompt + case.output / 2) * native.block_bytes / native.block_size
                row += f"; {ours * read / statistics.median(limits):.0%} of {statistics.median(limits) / 1e9:.0f} GB/s"
            print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("peers", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--speculate", default="off", help="auto, to race the default against our own `off`")
    main(**vars(parser.parse_args()))
