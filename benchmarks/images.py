"""Questions about images: seconds to the first token, ours over HTTP and transformers' in this process, in turns.

It also gives the mean gap between our log-probabilities and those of transformers in float32, over our answer. The
checkpoint must be an Idefics3 or SmolVLM model, whose processor runs without torchvision.
"""

import argparse
import base64
import copy
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import torch
import transformers
from servers import running

QUESTIONS = "Describe this image in detail.", "What are its main colours?"


def ask(client: httpx.Client, image: Path, question: str, tokens: int = 1) -> tuple[float, Any]:
    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    options = {"max_tokens": tokens, "temperature": 0, "logprobs": True, "return_token_ids": True}
    time.sleep(0.2)  # until the other side's threads have stopped spinning
    began = time.perf_counter()
    reply = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}], **options})
    return time.perf_counter() - began, reply.raise_for_status().json()["choices"][0]


@torch.inference_mode()
def main(source: str, clients: dict[str, httpx.Client], images: list[Path], dtype: torch.dtype) -> None:
    processor = transformers.AutoProcessor.from_pretrained(source)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=dtype)
    for image in images:
        content = [{"type": "image", "path": str(image)}, {"type": "text", "text": QUESTIONS[0]}]
        chat = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        began = time.perf_counter()
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **chat)
        prompt = model(**inputs, logits_to_keep=1)
        theirs, length = time.perf_counter() - began, inputs["input_ids"].shape[1]
        print(f"{image.name}: {length} tokens; transformers {theirs:.2f} s")

        for package, client in clients.items():
            first, second = (ask(client, image, question)[0] for question in QUESTIONS)
            answer = ask(client, image, QUESTIONS[0], 64)[1]
            ids = torch.tensor([answer["token_ids"]])
            logits = torch.cat([prompt.logits, model(ids, cache=copy.deepcopy(prompt.cache)).logits], 1)[0, :-1]
            ours = torch.tensor([each["logprob"] for each in answer["logprobs"]["content"]])
            gap = (logits.float().log_softmax(1).gather(1, ids.T)[:, 0] - ours).abs().mean()
            print(f"  {package}: {first:.2f} s, ratio {theirs / first:.2f}; second question {second:.3f} s", end="")
            print(f", {first / second:.0f} times as fast; gap {gap:.4f}\n    {answer['message']['content']!r:.110}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the checkpoint")
    parser.add_argument("--packages", nargs="+", required=True)
    parser.add_argument("--images", nargs="+", type=Path, required=True)
    parser.add_argument("--dtype", default="float32", help="of transformers; bfloat16 is faster on some CPUs")
    given = parser.parse_args()
    with ExitStack() as stack:
        addresses = {package: stack.enter_context(running(package))[0] for package in given.packages}
        opened = {name: httpx.Client(base_url=f"http://{at}", timeout=600) for name, at in addresses.items()}
        main(given.source, opened, given.images, getattr(torch, given.dtype))
