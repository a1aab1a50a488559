"""How each family resizes and tiles an image, and which tokens stand for it. Sizes are (height, width), in pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field
from PIL import Image

from ltserve.images import files
from ltserve.images.settings import (
    CLIP,
    Area,
    Pixels,
    ProcessorSettings,
    S,
    TokenId,
    convert,
    json_object,
    saved_settings,
)
from ltserve.spec.errors import InvalidRequest
from ltserve.spec.images import ImageFile, Tile

Size = tuple[int, int]
Json = Mapping[str, Any]

LOW_DETAIL_SIDE = 512  # as at OpenAI
MAX_QWEN_TOKENS = 4096  # for an image. Its own limit is 16,384, whose attention would hold a CPU for many minutes


class TileTokens(NamedTuple):
    """The tokens that replace one placeholder."""

    ids: list[int]
    offset: int = 0  # of the first that gets an embedding
    gap: int = 0


class Processor(ABC):
    """A chat template writes `placeholder` once for each image. `text` turns that into one for each of its tiles."""

    settings: ProcessorSettings
    placeholder: int
    token_side: int  # the pixels on a side of the square that one token covers
    max_tile_tokens: int

    @abstractmethod
    def tile_sizes(self, file: ImageFile) -> list[Size]: ...

    def text(self, file: ImageFile, spell: Callable[[int], str]) -> str:
        return spell(self.placeholder)

    def tokens(self, rows: int, columns: int, token_id: Callable[[str], int]) -> TileTokens:
        return TileTokens([self.placeholder] * (rows * columns))

    def tiles(self, file: ImageFile) -> list[Tile]:
        with files.decoded(file.data) as image:
            return [Tile(tile.height, tile.width, tile.tobytes()) for tile in self._cut(image, file)]

    def _cut(self, image: Image.Image, file: ImageFile) -> list[Image.Image]:
        return [self._resized(image, size) for size in self.tile_sizes(file)]

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size[::-1], self.settings.resample)


class _LongestEdge(Struct, forbid_unknown_fields=True):
    longest_edge: Pixels


class Idefics3(Processor):
    """Scales an image to a fixed longest edge, and cuts it into square tiles. The last tile is the whole image."""

    class Settings(ProcessorSettings, kw_only=True):
        resample: Literal[0, 1, 2, 3, 4, 5] = 1
        size: _LongestEdge = field(default_factory=lambda: _LongestEdge(4 * 364))
        max_image_size: _LongestEdge = field(default_factory=lambda: _LongestEdge(364))
        do_image_splitting: bool = True
        image_token_id: TokenId = 128257
        scale_factor: Pixels = 2
        patch_size: Pixels = 32

    settings: Settings

    def __init__(self, saved: Json, config: Json, vision: Json) -> None:
        model = _pick(config, "image_token_id", "scale_factor") | _pick(vision, "patch_size")
        self.settings = settings = _read({**saved, **model}, self.Settings)
        self.placeholder, self.token_side = settings.image_token_id, settings.patch_size * settings.scale_factor
        self._side = settings.max_image_size.longest_edge
        self.max_tile_tokens = (self._side // self.token_side) ** 2

    def tile_sizes(self, file: ImageFile) -> list[Size]:
        return [(self._side, self._side)] * (1 + math.prod(self._grid(file)))

    def text(self, file: ImageFile, spell: Callable[[int], str]) -> str:
        (rows, columns), around, image = self._grid(file), "<fake_token_around_image>", spell(self.placeholder)
        lines = ("".join(f"{around}<row_{r + 1}_col_{c + 1}>{image}" for c in range(columns)) for r in range(rows))
        return "".join(f"{line}\n" for line in lines) + "\n" * bool(rows) + f"{around}<global-img>{image}{around}"

    def _cut(self, image: Image.Image, file: ImageFile) -> list[Image.Image]:
        (rows, columns), side, image = self._grid(file), self._side, self._resized(image, self._scaled(file))
        if rows:
            image = self._resized(image, (rows * side, columns * side))
        corners = ((c * side, r * side) for r in range(rows) for c in range(columns))
        return [*(image.crop((x, y, x + side, y + side)) for x, y in corners), self._resized(image, (side, side))]

    def _scaled(self, file: ImageFile) -> Size:
        def even(size: Size) -> Size:
            height, width = size
            return (height + height % 2, width) if file.width >= file.height else (height, width + width % 2)

        size = even(_with_longest_edge((file.height, file.width), self.settings.size.longest_edge))
        size = _with_longest_edge(size, 4096) if max(size) > 4096 else size
        return max(1, size[0]), max(1, size[1])

    def _grid(self, file: ImageFile) -> Size:
        """The rows and columns of tiles, apart from the last. There are none if that one is enough."""
        size, side = self._scaled(file), self._side
        height, width = _with_longest_edge(size, math.ceil(max(size) / side) * side)
        grid = max(1, math.ceil(height / side)), max(1, math.ceil(width / side))
        return grid if self.settings.do_image_splitting and not file.low_detail and grid != (1, 1) else (0, 0)


class Qwen(Processor):
    """Rounds each side to whole tokens, within limits on the area."""

    class Areas(Struct):
        shortest_edge: Area = 56 * 56
        longest_edge: Area = 28 * 28 * 1280

    class Settings(ProcessorSettings, kw_only=True):
        size: "Qwen.Areas | None" = None
        min_pixels: Area | None = None
        max_pixels: Area | None = None
        patch_size: Pixels = 16
        spatial_merge_size: Pixels = 2
        image_token_id: TokenId

    def __init__(self, saved: Json, config: Json, vision: Json) -> None:
        usual = CLIP | {"image_token_id": 248056 if config["model_type"].startswith("qwen3_5") else 151655}
        model = _pick(config, "image_token_id") | _pick(vision, "patch_size", "spatial_merge_size")
        self.settings = settings = _read({**usual, **saved, **model}, self.Settings)
        self.placeholder, self.token_side = settings.image_token_id, settings.patch_size * settings.spatial_merge_size
        areas = settings.size or self.Areas()
        self._least, self._most = settings.min_pixels or areas.shortest_edge, settings.max_pixels or areas.longest_edge
        self._most = min(self._most, MAX_QWEN_TOKENS * self.token_side**2)
        self.max_tile_tokens = max(self._most, 4 * self._least) // self.token_side**2 + 200  # thin images round up

    def tile_sizes(self, file: ImageFile) -> list[Size]:
        size, unit = (file.height, file.width), self.token_side
        if max(size) / min(size) > 200:
            raise InvalidRequest(f"An image is {size[1]} by {size[0]} pixels; this model takes ratios up to 200")
        most = min(self._most, LOW_DETAIL_SIDE**2) if file.low_detail else self._most
        area, least = math.prod(round(side / unit) * unit for side in size), min(self._least, most)
        if area > most:
            height, width = (max(1, math.floor(side / math.sqrt(math.prod(size) / most) / unit)) for side in size)
        elif area < least:
            height, width = (math.ceil(side * math.sqrt(least / math.prod(size)) / unit) for side in size)
        else:
            height, width = (round(side / unit) for side in size)
        return [(height * unit, width * unit)]


class Gemma3(Processor):
    """Squeezes an image into one square."""

    class Square(Struct, forbid_unknown_fields=True):
        height: Pixels = 224
        width: Pixels = 224

    class Settings(ProcessorSettings, kw_only=True):
        resample: Literal[0, 1, 2, 3, 4, 5] = 2
        size: "Gemma3.Square | None" = None
        do_pan_and_scan: Literal[False] = False
        mm_tokens_per_image: Pixels = 256
        boi_token_index: TokenId = 255999
        eoi_token_index: TokenId = 256000
        image_token_index: TokenId = 262144
        vocab_size: Area = 262208

    settings: Settings

    def __init__(self, saved: Json, config: Json, vision: Json) -> None:
        model = _pick(config, "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")
        self.settings = settings = _read(
            {**saved, **model, **_pick(config["text_config"], "vocab_size")}, self.Settings
        )
        self._square, self.max_tile_tokens = settings.size or self.Square(), settings.mm_tokens_per_image
        self.placeholder = settings.boi_token_index
        self.token_side = self._square.height // math.isqrt(self.max_tile_tokens)

    def tile_sizes(self, file: ImageFile) -> list[Size]:
        return [(self._square.height, self._square.width)]

    def text(self, file: ImageFile, spell: Callable[[int], str]) -> str:
        return f"\n\n{spell(self.placeholder)}{spell(self.settings.eoi_token_index)}\n\n"

    def tokens(self, rows: int, columns: int, token_id: Callable[[str], int]) -> TileTokens:
        token = self.settings.image_token_index
        return TileTokens([self.placeholder, *[token if token < self.settings.vocab_size else 0] * (rows * columns)], 1)


class Gemma4(Processor):
    """Scales an image up or down to the most whole tokens that fit a budget."""

    class Settings(ProcessorSettings, kw_only=True):
        do_normalize: bool = False
        max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
        patch_size: Pixels = 16
        pooling_kernel_size: Pixels = 3
        boi_token_id: TokenId = 255999
        eoi_token_id: TokenId = 258882
        image_token_id: TokenId = 258880

    settings: Settings

    def __init__(self, saved: Json, config: Json, vision: Json) -> None:
        model = _pick(config, "boi_token_id", "eoi_token_id", "image_token_id")
        model |= _pick(vision, "patch_size", "pooling_kernel_size")
        self.settings = settings = _read({"image_mean": 0, "image_std": 1, **saved, **model}, self.Settings)
        self.placeholder, self.token_side = settings.image_token_id, settings.patch_size * settings.pooling_kernel_size
        self.max_tile_tokens = settings.max_soft_tokens

    def tile_sizes(self, file: ImageFile) -> list[Size]:
        tokens, unit = 70 if file.low_detail else self.max_tile_tokens, self.token_side
        factor = math.sqrt(tokens * unit**2 / (file.height * file.width))
        rows, columns = (math.floor(factor * side / unit) for side in (file.height, file.width))
        if not rows:
            rows, columns = 1, min(file.width // file.height, tokens)
        elif not columns:
            rows, columns = min(file.height // file.width, tokens), 1
        return [(rows * unit, columns * unit)]

    def text(self, file: ImageFile, spell: Callable[[int], str]) -> str:
        return "".join(map(spell, (self.settings.boi_token_id, self.placeholder, self.settings.eoi_token_id)))


class Pixtral(Processor):
    """Shrinks an image to a longest edge, and rounds each side up to whole tokens. A token ends each row."""

    class Settings(ProcessorSettings, kw_only=True):
        size: _LongestEdge = field(default_factory=lambda: _LongestEdge(1024))
        patch_size: Pixels
        spatial_merge_size: Pixels = 2
        image_token_index: TokenId = 10
        image_break_token: str = "[IMG_BREAK]"
        image_end_token: str = "[IMG_END]"

    settings: Settings

    def __init__(self, saved: Json, config: Json, vision: Json) -> None:
        model = _pick(config, "image_token_index") | {"spatial_merge_size": config.get("spatial_merge_size")}
        self.settings = settings = _read(
            {**CLIP, **saved, **model, "patch_size": vision.get("patch_size", 16)}, self.Settings
        )
        self.placeholder, self.token_side = (
            settings.image_token_index,
            settings.patch_size * settings.spatial_merge_size,
        )
        self.max_tile_tokens = math.ceil(settings.size.longest_edge / self.token_side) ** 2

    def tile_sizes(self, file: ImageFile) -> list[Size]:
        longest, unit = self.settings.size.longest_edge, self.token_side
        ratio = max(1, max(file.height, file.width) / (min(longest, LOW_DETAIL_SIDE) if file.low_detail else longest))
        rows, columns = (max(1, math.ceil(math.floor(side / ratio) / unit)) for side in (file.height, file.width))
        return [(rows * unit, columns * unit)]

    def tokens(self, rows: int, columns: int, token_id: Callable[[str], int]) -> TileTokens:
        ids = [*[self.placeholder] * columns, token_id(self.settings.image_break_token)] * rows
        return TileTokens([*ids[:-1], token_id(self.settings.image_end_token)], gap=1)


_FAMILIES: dict[str, Callable[[Json, Json, Json], Processor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Pixtral,
}


def processor_for(checkpoint_files: Mapping[str, bytes]) -> Processor | None:
    """The checkpoint's image processor. None if its family has none here, or if it lacks the settings."""
    config = json_object(checkpoint_files, "config.json")
    family, vision = _FAMILIES.get(str(config.get("model_type"))), config.get("vision_config")
    if not family or not isinstance(vision, dict) or not (saved := saved_settings(checkpoint_files)):
        return None
    return family(saved, config, vision)


def _read(settings: Json, kind: type[S]) -> S:
    return convert(settings, kind, "the image processor")


def _pick(config: Json, *keys: str) -> dict[str, Any]:
    return {key: config[key] for key in keys if key in config}


def _with_longest_edge(size: Size, longest: int) -> Size:
    aspect = size[1] / size[0]
    return (int(longest / aspect), longest) if aspect >= 1 else (longest, int(longest * aspect))
