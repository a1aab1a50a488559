"""What images change in a forward pass: some tokens' embeddings, RoPE's positions, and how far a token sees."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ltserve.spec.images import ImageTokens

LAYOUT_COLUMNS = 5  # the row of `embeddings` or -1, the last position seen, and RoPE's time, row and column

TokenRun = tuple[Sequence[ImageTokens], int, int]
"""A sequence's images, and the position and number of the consecutive tokens that a pass computes of it."""


class ImageInputs(NamedTuple):
    layout: Tensor  # [tokens, LAYOUT_COLUMNS]
    embeddings: Tensor  # [at least 1, levels * width]; the levels after the first are DeepStack's

    @classmethod
    def of(cls, runs: Iterable[TokenRun], width: int) -> Self:
        layouts, pieces, rows = [], list[bytes](), 0
        for images, start, count in runs:
            layouts.append(layout := _layout(images, start, count))
            if images:
                is_image = layout[:, 0] == 0
                layout[is_image, 0] = np.arange(rows, rows := rows + int(is_image.sum()))
                pieces += (image.embeddings for image in images)
        values = bytearray().join(pieces) if rows else bytearray(4 * width)
        embeddings = np.frombuffer(values, np.float32).reshape(max(1, rows), width)
        return cls(torch.from_numpy(np.concatenate(layouts)), torch.from_numpy(embeddings))

    @property
    def reach(self) -> Tensor:
        return self.layout[:, 1].contiguous()

    @property
    def rope_positions(self) -> Tensor:
        return self.layout[:, 2:].contiguous()

    def replace_ids(self, ids: Tensor, filler: int) -> Tensor:
        return torch.where(self.layout[:, 0] < 0, ids, filler)

    def replace(self, x: Tensor) -> Tensor:
        """Gives the images' tokens their embeddings."""
        return torch.where(self.layout[:, :1] < 0, x, self._level(0, x.shape[1]))

    def add(self, x: Tensor, level: int) -> Tensor:
        """Adds one of DeepStack's levels to the images' tokens."""
        return torch.where(self.layout[:, :1] < 0, x, x + self._level(level, x.shape[1]))

    def _level(self, level: int, width: int) -> Tensor:
        return self.embeddings[:, level * width : (level + 1) * width].index_select(0, self.layout[:, 0].clamp(min=0))


def _layout(images: Sequence[ImageTokens], start: int, count: int) -> np.ndarray:
    """The layout of one run, with 0 for the row of every image token."""
    layout = np.arange(start, start + count, dtype=np.int32).repeat(LAYOUT_COLUMNS).reshape(count, LAYOUT_COLUMNS)
    layout[:, 0], shift = -1, 0  # under multi-axis RoPE, an image takes as many positions as its longer side has tokens
    for span in (span for image in images for span in image.spans if span.start < start + count):
        if (inside := np.arange(max(span.start, start), min(span.end, start + count))).size:
            row, column = np.divmod(inside - span.start, span.columns + span.gap)
            corner = np.full_like(row, span.start + shift)
            embedded, last = np.where(column < span.columns, 0, -1), np.full_like(row, span.end - 1)
            layout[inside - start] = np.stack([embedded, last, corner, corner + row, corner + column], 1)
        saved = span.end - span.start - max(span.rows, span.columns)
        layout[max(0, span.end - start) :, 2:] -= saved
        shift -= saved
    return layout
