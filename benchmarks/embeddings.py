"""Texts a second: ours through the OpenAI SDK, and sentence-transformers in this process, in turns.

Usage: python benchmarks/embeddings.py sentence-transformers/all-MiniLM-L6-v2 TEXT_FILE
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openai
from sentence_transformers import SentenceTransformer
from servers import running

ROUNDS = 5


def main(source: str, text: str, address: str) -> None:
    model, client = (
        SentenceTransformer(source, device="cpu"),
        openai.OpenAI(base_url=f"http://{address}/v1", api_key="-"),
    )

    def ours(texts: list[str]) -> np.ndarray:
        reply = client.embeddings.create(model="m", input=texts, extra_body={"truncate_prompt_tokens": -1})
        return np.array([each.embedding for each in reply.data])

    def timed(embed: Callable[[list[str]], np.ndarray], texts: list[str], size: int) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        vectors = np.concatenate([embed(texts[i : i + size]) for i in range(0, len(texts), size)])
        return len(texts) / (time.perf_counter() - began), vectors

    paragraphs = [line for line in text.splitlines() if len(line) > 200]
    sentences = [sentence for paragraph in paragraphs for sentence in paragraph.split(" . ")]
    for case, texts, size in [
        ("sentences, 1 a call", sentences[:200], 1),
        ("sentences, 32 a call", sentences[:512], 32),
        ("sentences, 1024 a call", sentences[:1024], 1024),
        ("paragraphs, 256 a call", paragraphs[:256], 256),
    ]:
        runs = [[timed(embed, texts, size) for embed in (ours, model.encode)] for _ in range(ROUNDS)]
        mine, theirs = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        x, y = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for _, vectors in runs[0])
        print(
            f"{case:23} {mine:5.0f} : {theirs:5.0f} texts/s  ratio {mine / theirs:.2f}",
            f"least cosine {(x * y).sum(1).min():.6f}",
        )


if __name__ == "__main__":
    with running(sys.argv[1]) as (http_address, _):
        main(sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8"), http_address)
