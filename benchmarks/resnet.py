"""Images a second: 16 tritonclient threads with one image a request, and eager PyTorch called one image at a time.

Usage: python benchmarks/resnet.py resnet.pt2      The package is of examples/resnet.py.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import tritonclient.grpc
import tritonclient.http
from servers import running
from transformers import ResNetForImageClassification

CLIENTS, EACH, ROUNDS = 16, 8, 5
IMAGES = np.random.default_rng(0).standard_normal((CLIENTS, EACH, 1, 3, 224, 224), np.float32)


def served(protocol: object, address: str) -> np.ndarray:
    def client(images: np.ndarray) -> list[np.ndarray]:
        with protocol.InferenceServerClient(address) as triton:
            given = protocol.InferInput("pixel_values", images.shape[1:], "FP32")
            return [triton.infer("m", [given.set_data_from_numpy(image)]).as_numpy("logits") for image in images]

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.array(list(pool.map(client, IMAGES)))


@torch.inference_mode()
def eager(module: torch.nn.Module) -> np.ndarray:
    return np.array([[module(torch.from_numpy(image)).logits.numpy() for image in images] for images in IMAGES])


if __name__ == "__main__":
    with running(sys.argv[1]) as (http_address, grpc_address):
        sides = {
            "eager": partial(eager, ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()),
            "gRPC": partial(served, tritonclient.grpc, grpc_address),
            "HTTP": partial(served, tritonclient.http, http_address),
        }
        rates, logits = {name: [] for name in sides}, {}
        for _ in range(ROUNDS):
            for name, run in sides.items():
                began = time.perf_counter()
                logits[name] = run()
                rates[name].append(CLIENTS * EACH / (time.perf_counter() - began))
    for name in sides:
        rate, gap = statistics.median(rates[name]), np.abs(logits[name] - logits["eager"]).max()
        print(f"{name:6} {rate:5.1f} images/s  ratio {rate / statistics.median(rates['eager']):.2f}  off by {gap:.1e}")
