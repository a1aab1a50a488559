"""Images whose tokens see each other, under any load, against the scheduler tests' worker with no weights."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ltserve.engine.images import ImageEncoder
from ltserve.engine.sequence import Sequence
from ltserve.engine.training_memory import TrainingMemory
from ltserve.spec.images import EncodedTile, ImageFile, ImageSpan, PromptImage, TowerShape
from ltserve.spec.request import Request
from ltserve.spec.state import blocks_held
from tests.engine.test_scheduler import SIZE, VOCAB, Bench, undisturbed

LARGEST = 15  # tokens in an image, which is more than a step's budget


def seen(chunk):
    """The chunk with each image token's embedding, which here is one byte, in place of its id."""
    tokens, end = list(chunk.tokens), chunk.start + len(chunk.tokens)
    for image in chunk.images:
        (span,) = image.spans
        assert not span.start < end < span.end, "a step ends inside an image"
        for position, value in zip(
            range(max(span.start, chunk.start), min(span.end, end)), image.embeddings, strict=True
        ):
            tokens[position - chunk.start] = value
    return replace(chunk, tokens=tokens)


@pytest.mark.parametrize("seed", range(24))
def test_an_image_is_computed_whole_and_never_mistaken_for_another(seed):
    rng, windows, expected = random.Random(seed), [(0,), (0, 6, 6), (2,)][seed % 3], {}
    blocks = sum(blocks_held(16 * SIZE, window and window + LARGEST, SIZE) for window in windows)
    options = {"stages": 1 + seed // 2 % 2, "host_blocks": seed % 5, "windows": windows, "image_tokens": LARGEST}
    bench = Bench(blocks, speculate=seed % 2, **options)
    send = bench.worker.send
    bench.worker.send = lambda plan: send(replace(plan, chunks=[*map(seen, plan.chunks)]))
    for call in range(80):
        ids, values, images, embeddings = [], [], [], {}
        for _ in range(rng.randrange(4)):
            text, size, kind = [1] * rng.choice([0, 3]), rng.choice([1, 6, LARGEST]), rng.randrange(2)
            digest = bytes([size, kind])
            embeddings[digest] = bytes(range(100 + 20 * kind, 100 + 20 * kind + size))
            images.append(PromptImage(ImageFile(digest, b"", 1, 1, False), [ImageSpan(len(ids) + len(text), 1, size)]))
            ids, values = [*ids, *text, *[0] * size], [*values, *text, *embeddings[digest]]
        question = rng.choices(range(VOCAB), k=rng.randint(1, 3))
        request = Request(ids + question, rng.randint(1, 7), images=images)
        sequence = Sequence(request, 0, call, bidirectional_images=True, embeddings=embeddings)
        bench.scheduler.waiting.append(sequence)
        bench.events[sequence], expected[sequence] = [], undisturbed(replace(request, prompt=values + question))[0]
        for _ in range(rng.randrange(6)):
            bench.advance()
    bench.drain()
    assert {each: each.tokens[len(each.request.prompt) :] for each in expected} == expected
    assert not bench.scheduler.pool.used


def test_a_request_that_waits_for_the_tower_takes_no_memory_from_a_job():
    image = PromptImage(ImageFile(b"new", b"", 1, 1, False), [ImageSpan(0, 1, 1)])
    scheduler = SimpleNamespace(waiting=[sequence := Sequence(Request([0], 1, images=[image]), 0)], in_flight=[])
    (memory := TrainingMemory(scheduler, None, None, None)).blocks = 1
    memory.check_reclaim()
    assert not memory.reclaim_requested
    sequence.embeddings = {b"new": b""}
    memory.check_reclaim()
    assert memory.reclaim_requested


def test_questions_about_a_cached_image_do_not_starve_another():
    def asking(name):
        image = PromptImage(ImageFile(name, b"", 1, 1, False), [ImageSpan(0, 100, 100)])  # only one fits the cache
        encoder.add([sequence := Sequence(Request([0], 1, images=[image]), 0)])
        return sequence

    async def encode(message):
        return EncodedTile(bytes(4 * 100 * 100))

    async def overlapping_questions():
        task = asyncio.create_task(encoder.run(lambda: None, pytest.fail))
        latest, other = asking(b"popular"), asking(b"other")
        for _ in range(20):
            await asyncio.sleep(0.01)
            latest, _ = asking(b"popular"), encoder.remove(latest)
        task.cancel()
        return other.has_embeddings

    processor, shape = SimpleNamespace(tiles=lambda file: [None]), TowerShape(*[1] * 7)
    encoder = ImageEncoder(SimpleNamespace(encode=encode), processor, shape)
    assert asyncio.run(overlapping_questions())
