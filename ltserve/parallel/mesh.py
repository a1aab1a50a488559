"""One rank's groups."""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, get_args

import torch

from ltserve.kernels import aoti
from ltserve.parallel.groups import Alone, Gloo, Group, Link, Shared
from ltserve.spec.layout import Layout
from ltserve.spec.step import ANSWER_SECONDS, Place

Lane = Literal["serving", "forward", "backward"]
"""Serving steps run in the middle of training passes, so each kind of traffic has links of its own."""

_LANES: tuple[Lane, ...] = get_args(Lane)
_HEADER_BYTES = 128  # for the abort flag


@dataclass(frozen=True)
class Mesh:
    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    stage: Group = field(default_factory=Alone)  # the ranks that split this one's layers
    world: Group = field(default_factory=Alone)
    incoming: dict[Lane, Link] = field(default_factory=dict)
    outgoing: dict[Lane, Link] = field(default_factory=dict)

    @property
    def speaks(self) -> bool:
        return self.rank == self.layout.speaker


def connect(layout: Layout, place: Place) -> Mesh:
    """Waits for the ranks on other hosts. All make their groups in one order, so none waits in a circle."""
    if layout.size == 1:
        return Mesh()
    groups, here = list(_groups(layout)), range(*place.neighbours)
    offsets, size = {}, _HEADER_BYTES
    for name, members in groups:
        if all(member in here for member in members):
            offsets[name, members], size = size, size + len(members) * torch.ops.ltserve.seat_bytes()
    os.ftruncate(place.shared_fd, size)
    memory = torch.frombuffer(mmap.mmap(place.shared_fd, size), dtype=torch.uint8)
    timeout = timedelta(seconds=ANSWER_SECONDS)
    store = place.store and torch.distributed.TCPStore(  # type: ignore[attr-defined]
        *place.store,
        None,
        place.rank == 0,
        timeout,
        False,
        master_listen_fd=place.store_fd if place.rank == 0 else None,
    )

    made: dict[tuple[str, int], Shared | Gloo] = {}
    for name, members in groups:
        if place.rank in members:
            member = members.index(place.rank)
            made[name, member if name in _LANES else 0] = (
                Shared(memory, offsets[name, members], member, len(members))
                if (name, members) in offsets
                else Gloo(aoti.gloo(store, f"{name} {members}", member, len(members), place.address, timeout))
            )
    if stage := made.get(("stage", 0)):
        stage.serve_graphs()
    outgoing, incoming = ({lane: made[lane, end] for lane in _LANES if (lane, end) in made} for end in (0, 1))
    return Mesh(layout, place.rank, stage or Alone(), made["world", 0], dict(incoming), dict(outgoing))


def _groups(layout: Layout) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "world", tuple(range(layout.size))
    for first in range(0, layout.size, layout.tp) if layout.tp > 1 else ():
        yield "stage", tuple(range(first, first + layout.tp))
    for rank in range(layout.size - layout.tp):
        pair = rank, rank + layout.tp
        yield from (("serving", pair), ("forward", pair), ("backward", pair[::-1]))
