"""A microbatch on one token axis, without padding. A prefix that neighbouring rows share is there once.

So the rows form a prefix tree, and a row's path lists the indices of its tokens from the root.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ltserve.kernels import device
from ltserve.kernels.library import BLOCK_SIZE, MAX_SEGMENT
from ltserve.spec.step import LONG_ROPE
from ltserve.spec.training import PackedSequence, input_tokens


@dataclass(frozen=True)
class PagedLayout:
    """The microbatch's layout for the paged attention kernel. Rows share whole blocks, and repeat a partial one."""

    tokens: Tensor  # indices into the microbatch
    positions: Tensor
    rows: Tensor
    tables: Tensor
    blocks: int
    firsts: Tensor  # for each of the microbatch's tokens, where it first appears here


@dataclass(frozen=True)
class PackedTokens:
    ids: Tensor
    positions: Tensor
    rope_positions: Tensor  # with LONG_ROPE added in the rows that LongRoPE counts as long
    paths: list[tuple[Tensor, int]]  # each row's tokens in the microbatch, and the first position that is its own
    paging: PagedLayout
    logits_indices: Tensor  # the indices of the tokens whose logits predict `targets`
    targets: Tensor
    roots: Tensor  # for each token, the first token that it attends to
    ends: Tensor  # and the end of the tokens that attend to it
    whole: "PackedTokens | None" = None  # under context parallelism, the microbatch that this is a part of
    label_indices: Tensor | None = None  # and the indices of this part's labels in that microbatch

    def part(self, tokens: Tensor) -> "PackedTokens":
        """One context-parallel rank's part of the microbatch. It keeps the whole, which attention needs."""
        places = torch.full_like(self.ids, -1)
        places[tokens] = torch.arange(len(tokens), dtype=places.dtype, device=places.device)
        kept = (places[self.logits_indices] >= 0).nonzero()[:, 0]
        labels = {"logits_indices": places[self.logits_indices[kept]], "targets": self.targets[kept]}
        labels["label_indices"] = kept.cpu()
        inputs = {name: getattr(self, name)[tokens] for name in ("ids", "positions", "rope_positions")}
        return replace(self, whole=self, **inputs, **labels)  # type: ignore[arg-type]

    def runs(self, longest: int) -> list[tuple[int, int, int]]:
        """Cuts the tokens into runs that only continue each other: the start, the stop, and the token before, or -1."""
        runs = []
        for path, shared in self.paths:
            tokens = [-1, *path.tolist()]
            for first in range(shared, len(path), longest):
                runs.append((tokens[first + 1], tokens[min(first + longest, len(path))] + 1, tokens[first]))
        return runs

    @cached_property
    def segments(self) -> Tensor:
        """The runs as `scan_backward` takes them: short, and cut after each token that a row forks from."""
        before = {start: token for start, _, token in self.runs(MAX_SEGMENT)}
        starts = sorted(before.keys() | {token + 1 for token in before.values()})
        stops = [*starts[1:], len(self.ids)]
        ending_at = {stop - 1: i for i, stop in enumerate(stops)} | {-1: -1}
        parents = [ending_at[before.get(start, start - 1)] for start in starts]
        return indices([*starts, *stops, *parents]).view(3, -1).T.contiguous()

    def with_history(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Lists each row's own tokens after up to `length` of those that it shares.

        Returns the tokens' indices, their positions counted from each list's start, and where the own ones are.
        """
        lists = [path[max(0, shared - length) :] for path, shared in self.paths]
        positions = [torch.arange(len(tokens), dtype=torch.int32) for tokens in lists]
        is_own = [places >= min(length, shared) for places, (_, shared) in zip(positions, self.paths, strict=True)]
        tokens, places, own = torch.cat(lists), torch.cat(positions), torch.cat(is_own).nonzero()[:, 0]
        return tokens.to(self.ids.device), places.to(self.ids.device), own.to(self.ids.device)

    @classmethod
    def of(cls, rows: list[PackedSequence], multiple: int = 1) -> Self:
        """Packs the rows. A padding row rounds the token count up to a `multiple`, and fills an empty microbatch."""
        if padding := -input_tokens(rows) % multiple if rows else multiple:
            rows = [*rows, PackedSequence([0] * (padding + 1), [], 0)]
        ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        path: list[int] = []
        paths = []
        for row in rows:
            unshared = row.tokens[row.shared : -1]
            path = [*path[: row.shared], *range(len(ids), len(ids) + len(unshared))]
            ids += unshared
            positions += range(row.long_rope * LONG_ROPE + row.shared, row.long_rope * LONG_ROPE + len(path))
            logits_indices += (path[position - 1] for position in row.label_positions)
            if unshared:
                paths.append((indices(path, device.HOST), row.shared))
        targets = indices([row.tokens[position] for row in rows for position in row.label_positions])
        roots, ends = (torch.empty(len(ids), dtype=torch.int32) for _ in range(2))
        for tokens, _ in paths:
            roots[tokens], ends[tokens] = tokens[0], tokens[-1] + 1
        tree = roots.to(targets.device), ends.to(targets.device)
        inputs = indices(ids), indices(positions) % LONG_ROPE, indices(positions)
        return cls(*inputs, paths, _paging(paths), indices(logits_indices), targets.long(), *tree)


def _paging(paths: list[tuple[Tensor, int]]) -> PagedLayout:
    tables = np.zeros((len(paths), max(-(-len(path) // BLOCK_SIZE) for path, _ in paths)), np.int32)
    places: list[tuple[int, int, int]] = []
    firsts: list[int] = []
    blocks = 0
    for i, (path, shared) in enumerate(paths):
        kept, needed = shared // BLOCK_SIZE, -(-len(path) // BLOCK_SIZE)
        tables[i, :needed] = [*tables[i - 1, :kept], *range(blocks, blocks := blocks + needed - kept)]
        places += (
            (token, position, i) for position, token in enumerate(path.tolist()) if position >= kept * BLOCK_SIZE
        )
        firsts += range(len(places) - (len(path) - shared), len(places))
    tokens, positions, rows = (indices(list(column)) for column in zip(*places, strict=True))
    return PagedLayout(tokens, positions, rows, torch.from_numpy(tables).to(rows.device), blocks, indices(firsts))


def indices(values: list[int], torch_device: torch.device | None = None) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32)).to(torch_device or device.current().torch_device)
