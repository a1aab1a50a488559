"""Cuts a tile into a vision tower's patches, and finds each one's position embeddings."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ltserve.spec.images import Tile, TowerShape

TAPS = 4  # the most rows of position embeddings that a patch mixes


class Patches(NamedTuple):
    """The patches that merge into one token are consecutive. Attention does not depend on their order."""

    pixels: np.ndarray  # [patches, channel, y, x], in bytes
    places: Tensor  # [patches, 2]: the row and the column
    indices: Tensor  # [patches, TAPS], into the position embeddings
    weights: Tensor

    @classmethod
    def of(cls, tile: Tile, shape: TowerShape) -> Self:
        rows, columns, merge = tile.height // shape.patch, tile.width // shape.patch, shape.merge
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
        pixels = pixels[: rows * shape.patch, : columns * shape.patch]  # a convolution drops what is less than a patch
        pixels = pixels.reshape(rows, shape.patch, columns, shape.patch, 3)
        order = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge).swapaxes(1, 2).ravel()
        row, column = np.divmod(order, columns)
        places = torch.from_numpy(np.stack([row, column], 1))
        indices, weights = _taps(places, rows, columns, shape)
        padding = 0, TAPS - indices.shape[1]
        taps = (torch.nn.functional.pad(each, padding) for each in (indices.int(), weights))
        return cls(pixels.transpose(0, 2, 4, 1, 3)[row, column], places.int(), *taps)

    def normalized(self, rows: slice, shape: TowerShape) -> Tensor:
        scale, shift = (np.array(each, np.float32)[:, None, None] for each in (shape.pixel_scale, shape.pixel_shift))
        return torch.from_numpy(np.ascontiguousarray(self.pixels[rows] * scale + shift)).flatten(1)


def _taps(places: Tensor, rows: int, columns: int, shape: TowerShape) -> tuple[Tensor, Tensor]:
    (row, column), side = places.unbind(1), shape.side
    if shape.positions == "bilinear":  # the table is stretched over the tile, corner to corner
        (ys, y_weights), (xs, x_weights) = _neighbours(row, rows, side), _neighbours(column, columns, side)
        return (ys[:, :, None] * side + xs[:, None]).flatten(1), (y_weights[:, :, None] * x_weights[:, None]).flatten(1)
    if shape.positions == "buckets":  # in float32 as in transformers, whose rounding decides some of the buckets
        edges = torch.arange(1 / side, 1.0, 1 / side)
        shares = (row * (1 / torch.tensor(rows)), column * (1 / torch.tensor(columns)))
        row, column = (torch.bucketize(share.clamp(max=1 - 1e-6), edges, right=True) for share in shares)
    indices = torch.stack([column, row], 1) if shape.positions == "axes" else (row * side + column)[:, None]
    return indices, torch.ones(indices.shape)


def _neighbours(index: Tensor, count: int, side: int) -> tuple[Tensor, Tensor]:
    """The two rows or columns of the table that lie around each of a tile's, and their weights."""
    exact = index.float() * (side - 1) / max(1, count - 1)
    below, beyond = exact.long(), exact.frac()
    return torch.stack([below, (below + 1).clamp(max=side - 1)], 1), torch.stack([1 - beyond, beyond], 1)
