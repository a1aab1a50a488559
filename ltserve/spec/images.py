"""Images in a prompt, and the messages that have a worker encode them.

A vision tower turns each *tile* of an image into embeddings, which take the place of some of the prompt's tokens. The
front process keeps those embeddings, and sends them with each step or microbatch that computes their tokens.
"""

from typing import Literal

from msgspec import Struct

MAX_PIXELS = 8192 * 6144  # in an image: a 50-megapixel photograph
CACHED_IMAGE_TOKENS = 16384  # whose embeddings the front process holds; one request cannot have more


class ImageFile(Struct, frozen=True, array_like=True):
    """An image that is known to decode."""

    digest: bytes  # of the data and the detail
    data: bytes
    height: int  # these two are after EXIF's rotation
    width: int
    low_detail: bool


class ImageSpan(Struct, frozen=True, array_like=True):
    """The positions of one tile's embeddings: rows of tokens, with `gap` ordinary tokens between two rows."""

    start: int
    rows: int
    columns: int
    gap: int = 0

    @property
    def end(self) -> int:
        return self.start + self.rows * (self.columns + self.gap) - self.gap

    def tokens_before(self, position: int) -> int:
        rows, rest = divmod(max(0, min(position, self.end) - self.start), self.columns + self.gap)
        return rows * self.columns + min(rest, self.columns)


class ImageTokens(Struct, frozen=True, array_like=True):
    """An image as a worker sees it."""

    digest: bytes
    spans: list[ImageSpan]
    embeddings: bytes = b""  # float32, a row for each of the image's tokens that this step or row computes


class PromptImage(Struct, frozen=True, array_like=True):
    file: ImageFile
    spans: list[ImageSpan]

    @property
    def tokens(self) -> int:
        return sum(span.rows * span.columns for span in self.spans)


def with_embeddings(image: ImageTokens, embeddings: bytes, start: int, end: int) -> ImageTokens:
    """Attaches the rows of the image's `embeddings` that belong to the positions from `start` up to `end`."""
    first, last, count = (
        sum(span.tokens_before(at) for span in image.spans) for at in (start, end, image.spans[-1].end)
    )
    size = len(embeddings) // count
    return ImageTokens(image.digest, image.spans, embeddings[first * size : last * size])


class Tile(Struct, frozen=True, array_like=True):
    height: int
    width: int
    pixels: bytes  # RGB, by row


class EncodeTile(Struct, frozen=True, array_like=True, tag=True):
    """Gives rank 0's tower one slice of time. Steps run between the slices, so that streams keep flowing."""

    tile: Tile | None = None  # None goes on with the last
    abandon: bool = False


class EncodedTile(Struct, frozen=True, array_like=True, tag=True):
    embeddings: bytes | None = None  # None until the tile is done


PatchPositions = Literal["none", "grid", "buckets", "bilinear", "axes"]
"""How a patch finds its rows in a tower's learnt position embeddings. See worker/patches.py."""


class TowerShape(Struct, frozen=True):
    """What running a vision tower needs, beside its graphs, and what its memory depends on."""

    patch: int  # pixels on a side
    merge: int  # patches on a side of the square that becomes one token
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    embedding_width: int  # of a token: the text model's width, times one more than its DeepStack levels
    positions: PatchPositions = "none"
    side: int = 0  # of the table of position embeddings
    frequencies: list[list[float]] = []  # RoPE's, for a patch's row and for its column; none without RoPE
    scale: float = 0  # of attention's scores; 0 for the usual
    multi_axis: bool = False  # whether the text model's RoPE follows an image's rows and columns
    bidirectional: bool = False  # whether an image's tokens see each other in the text model
    # The rest come from the image processor and the weights.
    pixel_scale: list[float] = []  # for each channel
    pixel_shift: list[float] = []
    max_patches: int = 0  # in a tile
    weight_bytes: int = 0
    step_bytes: int = 0  # of activations in one call of a graph, or of a matrix as it is loaded

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def whole_tokens(self) -> int:
        """The most tokens that a step must compute together, because they see each other."""
        return self.max_patches // self.merge**2 * self.bidirectional

    @property
    def cache_bytes(self) -> int:
        return 4 * CACHED_IMAGE_TOKENS * self.embedding_width
