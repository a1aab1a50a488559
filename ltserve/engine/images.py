"""Has the workers' vision tower encode images, and caches the embeddings.

A sequence waits in the scheduler's queue until it has the embeddings of all its images, and keeps them to its end. So
preemption and crash recovery never need the tower.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection

from ltserve.engine.sequence import Sequence
from ltserve.executor.supervisor import Supervisor
from ltserve.images.processors import Processor
from ltserve.spec.errors import GenerationFailed, LtserveError, Overloaded
from ltserve.spec.images import EncodeTile, ImageFile, Tile, TowerShape

MAX_WAITING_BYTES = 256 << 20  # of the files that are yet to be encoded
MAX_CRASHES = 2  # of the workers, on one tile


class _Abandoned(Exception):
    """Nobody wants the image any more."""


class ImageEncoder:
    def __init__(self, supervisor: Supervisor, processor: Processor, shape: TowerShape) -> None:
        self._supervisor, self._processor, self._shape = supervisor, processor, shape
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()  # by digest, least recently used first
        self._sequences: dict[Sequence, None] = {}  # the unfinished ones that have images, oldest first
        self._changed, self._tower = asyncio.Event(), asyncio.Lock()
        self._awaits_room = False
        self.queries = self.hits = self.tiles_encoded = 0

    @property
    def cached_bytes(self) -> int:
        return sum(map(len, self._cache.values()))

    def add(self, sequences: list[Sequence]) -> None:
        """Gives the sequences their embeddings at once if those are cached, and otherwise queues them."""
        images = (image for each in self._sequences if not each.has_embeddings for image in each.request.images)
        waiting = {id(image.file): image.file for image in images}  # only the choices of one request share a copy
        if sum(len(file.data) for file in waiting.values()) > MAX_WAITING_BYTES:
            raise Overloaded(f"{len(waiting)} images are waiting to be encoded; try again later")
        self.queries += len(digests := _files(sequences))
        self.hits += len(digests.keys() & self._cache.keys())
        self._sequences |= {sequence: None for sequence in sequences if sequence.request.images}
        if not self._awaits_room:  # or else a run of questions about cached images could keep the cache full for ever
            self._attach()
        self._changed.set()

    def remove(self, sequence: Sequence) -> None:
        if sequence.request.images:
            del self._sequences[sequence]
            self._changed.set()

    async def run(self, on_ready: Callable[[], None], fail: Callable[[Sequence, LtserveError], None]) -> None:
        """Encodes the images of one waiting sequence at a time, live ones first. It runs until cancelled."""
        while True:
            self._changed.clear()
            waiting = (each for each in self._sequences if not each.has_embeddings)
            sequence = min(waiting, key=lambda each: each.request.background, default=None)
            self._awaits_room = sequence is not None and not self._make_room(sequence)
            if not sequence or self._awaits_room:
                await self._changed.wait()  # an idle server has no deadline, and running sequences have theirs
                continue
            try:
                await self._encode_missing(sequence)
            except _Abandoned:
                pass
            except LtserveError as error:
                if not sequence.done:
                    fail(sequence, error)
            self._attach()
            on_ready()

    async def encode(self, file: ImageFile, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        """Runs the tower on each of the image's tiles, and returns their embeddings."""
        if cached := self._cache.get(file.digest):  # a GRPO job trains on the images that it has just sampled from
            return cached
        async with self._tower:
            try:
                tiles = await asyncio.to_thread(self._processor.tiles, file)
            except (MemoryError, ValueError, OSError) as error:
                raise GenerationFailed(f"an image could not be resized: {error!r:.200}") from None
            return b"".join([await self._encode_tile(tile, is_wanted) for tile in tiles])

    async def _encode_missing(self, sequence: Sequence) -> None:
        for digest, file in _files([sequence]).items():
            if digest not in self._cache:
                self._cache[digest] = await self.encode(file, lambda: file.digest in _files(self._sequences))  # noqa: B023

    async def _encode_tile(self, tile: Tile, is_wanted: Callable[[], bool]) -> bytes:
        for _ in range(MAX_CRASHES):
            message = EncodeTile(tile)
            while result := await self._supervisor.encode(message):
                if result.embeddings is not None:
                    self.tiles_encoded += 1
                    return result.embeddings
                if message.abandon:
                    raise _Abandoned
                message = EncodeTile(abandon=not is_wanted())
        raise GenerationFailed(f"{MAX_CRASHES} workers died while encoding this image")

    def _make_room(self, sequence: Sequence) -> bool:
        """Evicts unused embeddings until the sequence's fit. Returns False if it must wait for others to end."""
        sizes = {image.file.digest: 4 * image.tokens * self._shape.embedding_width for image in sequence.request.images}
        in_use = _files([each for each in self._sequences if each.has_embeddings]).keys() | sizes.keys()
        excess = (
            self.cached_bytes + sum(sizes[key] for key in sizes.keys() - self._cache.keys()) - self._shape.cache_bytes
        )
        for digest in [digest for digest in self._cache if digest not in in_use]:
            if excess > 0:
                excess -= len(self._cache.pop(digest))
        return excess <= 0

    def _attach(self) -> None:
        for sequence in self._sequences:
            if not sequence.has_embeddings and (digests := _files([sequence]).keys()) <= self._cache.keys():
                sequence.embeddings = {digest: self._cache[digest] for digest in digests}
                for digest in digests:
                    self._cache.move_to_end(digest)


def _files(sequences: Collection[Sequence]) -> dict[bytes, ImageFile]:
    return {image.file.digest: image.file for sequence in sequences for image in sequence.request.images}
