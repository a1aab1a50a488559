"""What every layout must do as one rank does."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ltserve.host.ports import free_port
from tests.adapters import WORDS, chat, download, events_of, finish, preference, start_job, tensors
from tests.checkpoints import random_ids, served_logprobs
from tests.harness import serving
from tests.serving.wire import open_stream

SECRET = "sixteen characters or more"
# Long and unlike each other, so that a step has several microbatches for a pipeline to overlap.
CHATS = [chat(f"{word} " * (90 + 9 * i), f"{word} indeed " * (1 + i % 4)) for i, word in enumerate(WORDS[:8])]
PAIRS = [preference(f"{word} " * 120, "yes", "no thanks") for word in WORDS[:6]]


def same_logprobs(ours, theirs, model=None):
    """Another order of summing flips a few of the f16 cache's roundings."""
    found = [served_logprobs(server, random_ids(300), model=model or server.model) for server in (ours, theirs)]
    assert (found[0] - found[1]).abs().max() < 0.02


def same_gradients(ours, theirs, start, folder, *, model, method="supervised", tolerance=5e-3, **settings):
    """One step of SGD moves an adapter by its gradient."""
    found = []
    for i, server in enumerate((ours, theirs)):
        rows = PAIRS if method == "dpo" else CHATS
        settings |= {"optimizer": "sgd", "learning_rate": 0.1, "n_epochs": 1, "batch_size": 8}
        job = finish(server, start_job(server, rows, rows[:5], model=model, method=method, **settings))
        figures = [v for e in events_of(server, job) for k, v in e.data.items() if k.endswith(("_loss", "_norm"))]
        moved = tensors(download(server, job, folder / f"{method}{i}"))
        found.append((figures, {name: moved[name] - before for name, before in tensors(start).items()}))
    assert found[0][0] == pytest.approx(found[1][0], rel=tolerance)
    for name, step in found[1][1].items():
        assert (found[0][1][name] - step).norm() < tolerance * step.norm(), name


def streams(server, disturb=lambda: None, tokens=150, **options):
    """The tokens and log-probabilities of 8 streams, which `disturb` meets once all have begun."""
    begun = threading.Barrier(9, timeout=120)

    def stream(seed):
        request = {"prompt": random_ids(5 + 9 * seed, seed), "max_tokens": tokens, "seed": seed, "ignore_eos": True}
        with contextlib.closing(open_stream(server, **request, logprobs=0, **options)) as response:
            lines = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            chunks = [next(lines)]
            begun.wait()
            chunks += lines
        assert "error" not in chunks[-1], chunks[-1]
        scores = [chunk["choices"][0]["logprobs"] for chunk in chunks]
        return [pair for some in scores for pair in zip(some["tokens"], some["token_logprobs"], strict=True)]

    with ThreadPoolExecutor(8) as pool:
        running = pool.map(stream, range(8))
        begun.wait()
        disturb()
        return list(running)


def host_environment(host, hosts, port):
    """What torchrun would set, and our own two."""
    given = {"RANK": host, "WORLD_SIZE": hosts, "MASTER_ADDR": "127.0.0.1"}
    return {name: str(value) for name, value in (given | {"LT_WORKER_PORT": port, "LT_WORKER_SECRET": SECRET}).items()}


@contextlib.contextmanager
def cluster(package, hosts, *options):
    """Hosts that are processes on loopback. Yields the first one's server, and the others."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        others = [
            stack.enter_context(serving(package, env=host_environment(host, hosts, port), wait=False))
            for host in range(1, hosts)
        ]
        yield stack.enter_context(serving(package, *options, env=host_environment(0, hosts, port))), others
