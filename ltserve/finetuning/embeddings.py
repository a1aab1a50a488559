"""A job's image embeddings. The tower is frozen, so it runs once for each image; a temporary file keeps them."""

from collections.abc import Awaitable, Callable, Iterable

from msgspec.structs import replace

from ltserve.data.dataset import Example
from ltserve.data.spool import Spool
from ltserve.spec.images import ImageFile, with_embeddings
from ltserve.spec.training import PackedSequence


class ImageEmbeddings:
    def __init__(self, encode: Callable[[ImageFile], Awaitable[bytes]]) -> None:
        self._encode, self._spool = encode, Spool[bytes](bytes, bytes)
        self._indices: dict[bytes, int] = {}

    async def prepare(self, examples: Iterable[Example], check_stop: Callable[[], None]) -> None:
        """Encodes the examples' images that are new."""
        for file in (image.file for example in examples for sequence in example for image in sequence.images):
            if file.digest not in self._indices:
                check_stop()
                self._spool.append(await self._encode(file))
                self._indices[file.digest] = len(self._spool) - 1

    def attached(self, row: PackedSequence) -> PackedSequence:
        """Returns the row with the embeddings of the image tokens that it does not share."""
        own = row.shared, len(row.tokens) - 1
        images = [with_embeddings(image, self._spool[self._indices[image.digest]], *own) for image in row.images]
        return replace(row, images=images) if images else row
