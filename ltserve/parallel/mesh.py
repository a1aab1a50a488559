"""One rank's communication groups for tensor and pipeline parallelism."""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, get_args

import torch

from ltserve.kernels import aoti, device
from ltserve.kernels.device import Device
from ltserve.kernels.triton import collective
from ltserve.parallel.groups import Gloo, Group, HostStaged, Link, Nccl, SharedMemory, SingleRank
from ltserve.spec.layout import Layout
from ltserve.spec.step import ANSWER_SECONDS, RankPlacement

Traffic = Literal["serving", "forward", "backward"]
"""Serving steps run in the middle of training passes, so each kind of traffic has links of its own."""

_TRAFFIC: tuple[Traffic, ...] = get_args(Traffic)
_TIMEOUT = timedelta(seconds=ANSWER_SECONDS)
_HEADER_BYTES = 128  # for the abort flag


@dataclass(frozen=True)
class Mesh:
    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    tp_group: Group = field(default_factory=SingleRank)  # the ranks of this pipeline stage
    world: Group = field(default_factory=SingleRank)
    incoming: dict[Traffic, Link] = field(default_factory=dict)
    outgoing: dict[Traffic, Link] = field(default_factory=dict)

    @property
    def is_output_rank(self) -> bool:
        """Whether this is the last stage's first rank, which reports tokens and losses to the front process."""
        return self.rank == self.layout.size - self.layout.tp


def connect(layout: Layout, place: RankPlacement) -> Mesh:
    """Creates the groups, waiting for other hosts. All ranks create them in one order, so they cannot deadlock."""
    if layout.size == 1:
        return Mesh()
    groups, here = list(_groups(layout)), range(*place.local_ranks)
    offsets, size = {}, _HEADER_BYTES
    for name, members in groups:
        if all(member in here for member in members):
            offsets[name, members], size = size, size + len(members) * torch.ops.ltserve.seat_bytes()
    os.ftruncate(place.shared_fd, size)
    memory = torch.frombuffer(mmap.mmap(place.shared_fd, size), dtype=torch.uint8)
    is_master = place.rank == 0
    store = place.store and torch.distributed.TCPStore(  # type: ignore[attr-defined]
        *place.store, None, is_master, _TIMEOUT, False, master_listen_fd=place.store_fd if is_master else None
    )

    made: dict[tuple[str, int], Link] = {}
    for name, members in groups:
        if place.rank in members:
            member = members.index(place.rank)
            made[name, member if name in _TRAFFIC else 0] = (
                SharedMemory(memory, offsets[name, members], member, len(members))
                if (name, members) in offsets
                else Gloo(aoti.gloo(store, f"{name} {members}", member, len(members), place.address, _TIMEOUT))
            )
    links = _for_gpus(made, ours, layout, place, store) if (ours := device.current()).gpu else made
    tp_group = links.get(("stage", 0), SingleRank())
    if isinstance(tp_group, SharedMemory | Gloo):
        tp_group.register_for_graphs()
    elif isinstance(tp_group, HostStaged):
        collective.sum_over_ranks = tp_group.sum
    outgoing, incoming = ({kind: links[kind, end] for kind in _TRAFFIC if (kind, end) in links} for end in (0, 1))
    return Mesh(layout, place.rank, tp_group, links["world", 0], incoming, outgoing)


def _for_gpus(
    hosts: dict[tuple[str, int], Link], ours: Device, layout: Layout, place: RankPlacement, store: Any
) -> dict[tuple[str, int], Link]:
    """Wraps the CPU groups for GPU tensors. NCCL is used if each rank has its own GPU, and only for the compute
    thread's groups: two threads could issue their calls in different orders on two ranks, and deadlock.
    """
    links: dict[tuple[str, int], Link] = {key: HostStaged(link, ours.torch_device) for key, link in hosts.items()}
    enough = ours.cuda and len(device.indices(ours.target)) >= len(range(*place.local_ranks))
    if not hosts["world", 0].gather(torch.tensor([float(enough)])).all():
        return links
    if not store:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = torch.distributed.FileStore(f"/proc/self/fd/{place.rendezvous_fd}", -1)  # type: ignore[attr-defined]
    for name, members in _groups(layout):
        if name in ("stage", "serving") and place.rank in members:
            member = members.index(place.rank)
            backend = aoti.nccl(store, f"nccl {name} {members}", member, len(members), _TIMEOUT)
            key = name, member if name in _TRAFFIC else 0
            links[key] = Nccl(hosts[key], ours.torch_device, backend)
    return links


def _groups(layout: Layout) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "world", tuple(range(layout.size))
    for first in range(0, layout.size, layout.tp) if layout.tp > 1 else ():
        yield "stage", tuple(range(first, first + layout.tp))
    for rank in range(layout.size - layout.tp):
        pair = rank, rank + layout.tp
        yield from (("serving", pair), ("forward", pair), ("backward", pair[::-1]))
