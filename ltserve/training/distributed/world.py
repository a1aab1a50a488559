"""Joining the process group of a distributed job, and broadcasting bytes in it."""

import ipaddress
import os
import socket

import psutil
import torch
from torch import distributed

from ltserve.kernels import device
from ltserve.parallel.training_mesh import TIMEOUT
from ltserve.spec.distributed import FileRendezvous


def local_ranks(rendezvous: FileRendezvous | None) -> tuple[int, int]:
    """The local rank and the local world size."""
    if rendezvous:
        return rendezvous.rank, rendezvous.ranks
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join(rendezvous: FileRendezvous | None) -> None:
    """Joins the default process group. If all ranks are on one host, they listen only on loopback."""
    if rendezvous or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface_of("127.0.0.1")
    backend = "cpu:gloo,cuda:nccl" if device.current().cuda else "gloo"
    if rendezvous:
        store = distributed.FileStore(rendezvous.file, rendezvous.ranks)  # type: ignore[attr-defined]
        distributed.init_process_group(
            backend, store=store, rank=rendezvous.rank, world_size=rendezvous.ranks, timeout=TIMEOUT
        )
    else:
        distributed.init_process_group(backend, timeout=TIMEOUT)


def interface_of(address: str) -> str:
    """The name of the network interface with this address, which is how Gloo and NCCL are told where to listen."""
    return next(
        name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and ipaddress.ip_address(entry.address.partition("%")[0]) == ipaddress.ip_address(address.partition("%")[0])
    )


def broadcast(message: bytes, by: int = 0) -> bytes:
    """Returns the message of rank `by`. torch's own object broadcast would use pickle."""
    size = torch.tensor(len(message))
    distributed.broadcast(size, by)
    body = bytearray(message if distributed.get_rank() == by else int(size))
    distributed.broadcast(torch.frombuffer(body, dtype=torch.uint8), by)
    return bytes(body)
