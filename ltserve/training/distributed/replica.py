"""Fault-tolerant replicas on torchft. A rank sums gradients with, and heals from, the same rank of the others."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torchft
from torch import Tensor, distributed
from torchft.checkpointing.pg_transport import PGTransport

from ltserve.kernels.device import HOST
from ltserve.parallel.training_mesh import in_buckets
from ltserve.spec.distributed import Commit, JoinQuorum, Quorum, Replication
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import TrainResult
from ltserve.training.distributed import admission, world
from ltserve.training.trainable import Trainable

MAX_FAILURES = 10  # of one step, in a row


class Replica:
    def __init__(self, replication: Replication, trainable: Trainable, first: JoinQuorum) -> None:
        self._replication, self._trainable, self._failures = replication, trainable, 0
        self._healed: bytes | None = None
        logging.getLogger("torchft").setLevel(logging.CRITICAL)  # it prints a traceback for each peer that is lost
        timeout, rank = timedelta(seconds=replication.seconds), distributed.get_rank()
        family, address = _address_towards(replication.lighthouse)
        os.environ["GLOO_SOCKET_IFNAME"] = world.interface_of(address)
        host = f"[{address}]" if ":" in address else address
        if rank == 0:  # left to itself, torch's store would listen on every address
            listener = socket.create_server((address, 0), family=family)
            port, socket_fd = listener.getsockname()[1], listener.detach()
            self._store = distributed.TCPStore(  # type: ignore[attr-defined]
                address, port, None, True, timeout, False, master_listen_fd=socket_fd
            )
        store_address, store_port = world.broadcast(f"{address} {port}".encode() if rank == 0 else b"").decode().split()
        self._group = torchft.ProcessGroupGloo(timeout)
        try:
            with _manager_bound_to(host):
                self._manager = torchft.Manager(
                    self._group,
                    self._load,
                    self._state,
                    min_replica_size=1,  # the lighthouse enforces the real minimum
                    use_async_quorum=False,  # the quorum's size decides each replica's examples
                    timeout=timeout,
                    quorum_timeout=timeout,
                    connect_timeout=timeout,
                    rank=rank,
                    world_size=distributed.get_world_size(),
                    store_addr=store_address,
                    store_port=int(store_port),
                    lighthouse_addr=f"http://{replication.lighthouse}",
                    replica_id=admission.replica_id(first.identity),
                    hostname=host,
                    checkpoint_transport=PGTransport(self._group, timeout, HOST),
                    init_sync=False,
                )
        except (RuntimeError, TimeoutError) as error:
            raise LtserveError(f"cannot reach the lighthouse at {replication.lighthouse}: {error!s:.200}") from None
        self._manager.load_state_dict({"step": first.step, "batches_committed": 0})
        self._manager._client = self._admission = admission.Admission(self._manager._client, first.identity)

    def join_quorum(self, command: JoinQuorum) -> Quorum:
        self._command, self._healed, manager = command, None, self._manager
        try:
            manager.start_quorum()
        except (RuntimeError, TimeoutError) as error:
            raise LtserveError(
                f"the lighthouse at {self._replication.lighthouse} gave no quorum within {self._replication.seconds} s "
                f"({error!s:.200}); start it or more replicas, or raise --replica-timeout. The same command resumes"
            ) from None
        steps = torch.tensor([manager.current_step(), -manager.current_step()])
        distributed.all_reduce(steps, distributed.ReduceOp.MAX)
        if steps.sum():
            raise LtserveError("only some of this replica's ranks were healed; run the same command again")
        return Quorum(manager.participating_rank(), manager.num_participants(), self._healed)

    def commit(self, command: Commit) -> TrainResult | None:
        """Sums the gradient over the quorum and takes the step. Returns None if it must be redone."""
        manager, gradients = self._manager, self._trainable.reduce_gradients()
        self._sum(totals := torch.tensor([command.loss, command.correct], dtype=torch.float64))
        in_buckets(gradients, self._sum)
        if manager.should_commit():
            self._failures, self._admission.established = 0, True
            return TrainResult(
                loss=float(totals[0]), correct=int(totals[1]), gradient_norm=self._trainable.step(command.update)
            )
        self._group.abort()  # a peer may still be waiting for us
        for gradient in gradients:
            gradient.zero_()
        self._failures += 1
        if self._failures == MAX_FAILURES:
            cause = getattr(manager.errored(), "original_exception", "another rank's exchange failed")
            raise LtserveError(
                f"step {command.update.step} failed {MAX_FAILURES} times among the replicas: {cause!s:.300}"
            )
        return None

    def _sum(self, tensor: Tensor) -> None:
        """Sums over the quorum. A failure does not raise: it makes `should_commit` false."""
        self._manager.allreduce(tensor, reduce_op=distributed.ReduceOp.SUM).wait()

    def _state(self) -> dict[str, Any]:
        return {"progress": self._command.progress, "tensors": self._trainable.state()}

    def _load(self, state: dict[str, Any]) -> None:
        for tensor, received in zip(self._trainable.state(), state["tensors"], strict=True):
            tensor.copy_(received)
        self._trainable.publish()
        self._healed = state["progress"]


@contextmanager
def _manager_bound_to(host: str) -> Iterator[None]:
    """torchft's `Manager` binds its unauthenticated server to every address, and has no option to choose one."""
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **given: server(**given | {"bind": f"{host}:0"})
    try:
        yield
    finally:
        torchft.manager.ManagerServer = server


def _address_towards(lighthouse: str) -> tuple[socket.AddressFamily, str]:
    """This host's address on the route to the lighthouse, which is loopback if that is. Nothing is sent."""
    host, _, port = lighthouse.rpartition(":")
    try:
        family, kind, _, _, place = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            return family, probe.getsockname()[0]
    except OSError as error:
        raise LtserveError(f"cannot reach the lighthouse at {lighthouse}: {error}") from None
