"""A rank's part in torchft. It sums its gradient with, and heals from, the same rank of each other replica."""

import hashlib
import logging
import os
import socket
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torchft
from torch import Tensor, distributed
from torchft.checkpointing.pg_transport import PGTransport

from ltserve.kernels.device import HOST
from ltserve.parallel.grid import in_buckets
from ltserve.spec.distributed import Commit, JoinQuorum, Quorum, Replication
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import TrainResult
from ltserve.training.distributed import world
from ltserve.training.trainable import Trainable

MAX_FAILURES = 10  # of one step, in a row
_OTHER_JOB = "another replica has another model, layout, template, data or settings; each job needs its own lighthouse"


class Replica:
    def __init__(self, replication: Replication, trainable: Trainable, step: int) -> None:
        self._replication, self._trainable, self._failures = replication, trainable, 0
        self._healed: bytes | None = None
        logging.getLogger("torchft").setLevel(logging.CRITICAL)  # it prints a traceback for each peer that is lost
        timeout, rank = timedelta(seconds=replication.seconds), distributed.get_rank()
        family, address = _facing(replication.lighthouse)
        os.environ["GLOO_SOCKET_IFNAME"] = world.interface_of(address)
        host = f"[{address}]" if ":" in address else address
        if rank == 0:  # torch's store and torchft's manager would both listen on every address
            listener = socket.create_server((address, 0), family=family)
            port, socket_fd = listener.getsockname()[1], listener.detach()
            self._store = distributed.TCPStore(  # type: ignore[attr-defined]
                address, port, None, True, timeout, False, master_listen_fd=socket_fd
            )
        store_address, store_port = world.broadcast(f"{address} {port}".encode() if rank == 0 else b"").decode().split()
        server, self._group = torchft.manager.ManagerServer, torchft.ProcessGroupGloo(timeout)
        try:
            with mock.patch("torchft.manager.ManagerServer", lambda **given: server(**given | {"bind": f"{host}:0"})):
                self._manager = torchft.Manager(
                    self._group,
                    self._load,
                    self._state,
                    min_replica_size=1,  # the lighthouse has the real one
                    use_async_quorum=False,  # a step's examples are shared out among those present
                    timeout=timeout,
                    quorum_timeout=timeout,
                    connect_timeout=timeout,
                    rank=rank,
                    world_size=distributed.get_world_size(),
                    store_addr=store_address,
                    store_port=int(store_port),
                    lighthouse_addr=f"http://{replication.lighthouse}",
                    hostname=host,
                    checkpoint_transport=PGTransport(self._group, timeout, HOST),
                    init_sync=False,
                )
        except (RuntimeError, TimeoutError) as error:
            raise LtserveError(f"cannot reach the lighthouse at {replication.lighthouse}: {error!s:.200}") from None
        self._manager.load_state_dict({"step": step, "batches_committed": 0})

    def join_quorum(self, order: JoinQuorum) -> Quorum:
        self._order, self._healed, manager = order, None, self._manager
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

    def commit(self, order: Commit) -> TrainResult | None:
        """None if the step must be done again."""
        manager, gradients = self._manager, self._trainable.collect()
        mark = int.from_bytes(hashlib.sha256(self._order.identity.encode()).digest()[:5])
        self._sum(tally := torch.tensor([order.loss, order.right, mark], dtype=torch.float64))
        if not manager.errored() and tally[2] != mark * manager.num_participants():
            raise LtserveError(_OTHER_JOB)
        in_buckets(gradients, self._sum)
        if manager.should_commit():
            self._failures = 0
            return TrainResult(
                loss=float(tally[0]), right=int(tally[1]), gradient_norm=self._trainable.step(order.update)
            )
        self._group.abort()  # a peer may still be waiting for us
        for gradient in gradients:
            gradient.zero_()
        self._failures += 1
        if self._failures == MAX_FAILURES:
            cause = getattr(manager.errored(), "original_exception", "another rank's exchange failed")
            raise LtserveError(
                f"step {order.update.step} failed {MAX_FAILURES} times among the replicas: {cause!s:.300}"
            )
        return None

    def _sum(self, tensor: Tensor) -> None:
        """A failure shows in the vote."""
        self._manager.allreduce(tensor, reduce_op=distributed.ReduceOp.SUM).wait()

    def _state(self) -> dict[str, Any]:
        return {"identity": self._order.identity, "progress": self._order.progress, "tensors": self._trainable.state()}

    def _load(self, state: dict[str, Any]) -> None:
        if state["identity"] != self._order.identity:
            raise LtserveError(_OTHER_JOB)
        for ours, theirs in zip(self._trainable.state(), state["tensors"], strict=True):
            ours.copy_(theirs)
        self._trainable.publish()
        self._healed = state["progress"]


def _facing(lighthouse: str) -> tuple[socket.AddressFamily, str]:
    """Our address on the way there, which is loopback if the lighthouse's is. Nothing is sent."""
    host, _, port = lighthouse.rpartition(":")
    try:
        family, kind, _, _, place = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            return family, probe.getsockname()[0]
    except OSError as error:
        raise LtserveError(f"cannot reach the lighthouse at {lighthouse}: {error}") from None
