"""Puts images' tokens into a prompt, where its chat template wrote a placeholder for each."""

from collections.abc import Callable, Sequence

from ltserve.images.processors import Processor
from ltserve.spec.errors import InvalidRequest, LtserveError
from ltserve.spec.images import CACHED_IMAGE_TOKENS, ImageFile, ImageSpan, PromptImage
from ltserve.text.tokenizer import Tokenizer

NO_TOWER = (
    "This model reads no images: it has no vision tower, or was compiled with --text-only, for a GPU, "
    "or from a checkpoint without its preprocessor_config.json"
)


class ImagePlacer:
    """`encode` does all of it. A caller that also tokenizes an answer calls `expand` before, and `place` after."""

    def __init__(self, processor: Processor, tokenizer: Tokenizer) -> None:
        self._processor, self._tokenizer = processor, tokenizer

    def encode(
        self, prompt: str, images: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], list[PromptImage]]:
        return self.place(tokenize(self.expand(prompt, images)), images)

    def expand(self, prompt: str, images: Sequence[ImageFile]) -> str:
        first, *rest = prompt.split(self._spell(self._processor.placeholder))
        if len(rest) != len(images):
            raise InvalidRequest(
                f"The chat template wrote {len(rest)} placeholders for {len(images)} images; "
                "it may take none in a tool's result, or right after one",
                param="messages",
            )
        texts = (self._processor.text(image, self._spell) for image in images)
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def place(self, ids: list[int], images: Sequence[ImageFile]) -> tuple[list[int], list[PromptImage]]:
        processor, placed, whole, done = self._processor, list[PromptImage](), list[int](), 0
        side = processor.token_side
        grids = [[(height // side, width // side) for height, width in processor.tile_sizes(each)] for each in images]
        places = (i for i, token in enumerate(ids) if token == processor.placeholder)
        if (count := sum(rows * columns for tiles in grids for rows, columns in tiles)) > CACHED_IMAGE_TOKENS:
            limit = f"the limit is {CACHED_IMAGE_TOKENS}, so send fewer, smaller or with `detail` 'low'"
            raise InvalidRequest(f"The images take {count} tokens; {limit}", param="messages")
        if ids.count(processor.placeholder) != sum(map(len, grids)):
            raise InvalidRequest("The tokenizer does not keep the images' placeholders as tokens", param="messages")
        for image, tiles in zip(images, grids, strict=True):
            placed.append(PromptImage(image, []))
            for (rows, columns), at in zip(tiles, places, strict=False):
                tokens = processor.tokens(rows, columns, self._token_id)
                whole += ids[done:at]
                placed[-1].spans.append(ImageSpan(len(whole) + tokens.offset, rows, columns, tokens.gap))
                whole += tokens.ids
                done = at + 1
        return whole + ids[done:], placed

    def _spell(self, token: int) -> str:
        if not (piece := self._tokenizer.piece(token)):
            raise LtserveError(f"config.json has the image token {token}, which the tokenizer lacks")
        return piece

    def _token_id(self, piece: str) -> int:
        if (token := self._tokenizer.token_id(piece)) is None:
            raise LtserveError(f"the image processor needs the token {piece!r}, which the tokenizer lacks")
        return token
