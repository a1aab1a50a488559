"""Decoding speed with and without `--speculate ngram`, on text that repeats its prompt and on text that does not.

Usage: python benchmarks/speculation.py PLAIN_URL SPECULATING_URL [--rounds 3]      Two servers of one package.
"""

import argparse
import json
import statistics
import time

import httpx

PARAGRAPH = """\
Mara kept the lighthouse on the northern cape for eleven years, and in all that time the lamp went dark only once. \
Every evening she climbed the ninety steps, wiped the salt from the glass, and wrote the weather in a green notebook \
that her father had started. The fishermen of the village below set their clocks by her light, and on feast days they \
left bread and smoked herring at her door. In the winter of the great storm, the cable to the mainland broke and the \
supply boat could not land for nineteen days. Mara burned her chairs to keep the oil from freezing, and turned the \
great lens by hand when the clockwork jammed. On the twelfth night a cargo ship, blind and leaking, saw the beam and \
swung away from the reef with less than a minute to spare. Its captain came back the next summer to thank her, with \
a brass telescope and a box of oranges. Mara gave the oranges to the school, put the telescope on the windowsill, and \
asked him whether he knew anything about mending clocks. He did not, but he stayed for a week and learned, and he \
returned every summer after that."""

CASES = {
    "repeating": {
        "messages": [
            {"role": "user", "content": f"Repeat this paragraph word for word, but change Mara to Ines.\n\n{PARAGRAPH}"}
        ],
        "temperature": 0,
        "max_tokens": 256,
    },
    "novel": {
        "messages": [{"role": "user", "content": "Tell me a surprising story."}],
        "temperature": 1,
        "seed": 1,
        "max_tokens": 128,
        "min_tokens": 128,
    },
}


def decode(url: str, case: dict[str, object]) -> tuple[list[int], float]:
    """Returns the generated tokens, and the tokens a second after the first."""
    tokens, first = [], 0.0
    body = case | {"stream": True, "return_token_ids": True}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=300) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                first = first or time.perf_counter()
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    return tokens, (len(tokens) - 1) / (time.perf_counter() - first)


def main(plain: str, speculating: str, rounds: int) -> None:
    for name, case in CASES.items():
        pairs = [(decode(plain, case), decode(speculating, case)) for _ in range(rounds)]
        if any(without[0] != drafted[0] for without, drafted in pairs):
            raise SystemExit(f"the two servers gave different tokens for the {name} case")
        rates = [statistics.median(pair[side][1] for pair in pairs) for side in range(2)]
        ratio = statistics.median(drafted[1] / without[1] for without, drafted in pairs)
        print(f"{name:10} {len(pairs[0][0][0])} tokens  {rates[0]:.1f} -> {rates[1]:.1f} tok/s  ratio {ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plain")
    parser.add_argument("speculating")
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
