"""Runs on every host but host 0: starts that host's ranks, and relays messages to and from the front process."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import signal

import msgspec
from msgspec.structs import replace

from ltserve.executor import frames
from ltserve.executor.frames import WorkerCrashed
from ltserve.executor.pool import WorkerPool
from ltserve.host.tasks import race
from ltserve.package.reader import Package, handle
from ltserve.profiling import capacity
from ltserve.spec import hosts
from ltserve.spec.errors import LtserveError
from ltserve.spec.hosts import Assignment, Challenge, Heartbeat, Hello, Shutdown
from ltserve.spec.images import EncodeTile
from ltserve.spec.layout import Cluster
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.step import Masks, StepPlan, WorkerSpec, frame
from ltserve.spec.training import TrainCommand

_RETRY_SECONDS = 0.2
_ASSIGNMENT_SECONDS = 30  # after this the connection may be dead, so we reconnect
_challenges, _replies = msgspec.msgpack.Decoder(Challenge), msgspec.msgpack.Decoder(Assignment | Shutdown)
_commands = msgspec.msgpack.Decoder(StepPlan | Masks | EncodeTile | MeasureMemory | TrainCommand | Heartbeat | Shutdown)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
log = logging.getLogger("ltserve")


class _ShutdownRequested(Exception):
    pass


class HostRelay:
    def __init__(self, package: Package, cluster: Cluster, threads: int | None) -> None:
        self._package, self._cluster = package, cluster
        self._threads = capacity.threads_per_rank(threads, capacity.ranks_per_host(package.manifest.layout, cluster))
        package.native()  # raises here if the package does not suit this host
        self._working = asyncio.Lock()

    async def run(self, drain_seconds: float) -> None:
        """Runs until the front process sends `Shutdown`, or a signal arrives."""
        signals = asyncio.Semaphore(0)
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        with contextlib.suppress(_ShutdownRequested):
            await race(self._follow(), self._drain_on(signals, drain_seconds))

    async def _drain_on(self, signals: asyncio.Semaphore, seconds: float) -> None:
        """Delays the exit after a signal: a launcher signals all hosts at once, and host 0 needs us while it drains."""
        await signals.acquire()
        await race(self._working.acquire(), signals.acquire(), asyncio.sleep(seconds + 2))

    async def _follow(self) -> None:
        while True:
            streams, spec = await self._join()
            log.info("Running ranks %d to %d", spec.place.local_ranks[0], spec.place.local_ranks[1] - 1)
            async with self._working:
                with contextlib.closing(WorkerPool(spec)) as pool, contextlib.suppress(WorkerCrashed, TimeoutError):
                    try:
                        await self._relay(pool, *streams)
                    finally:
                        streams[1].transport.abort()
            log.warning("This generation of workers has ended; joining the next")

    async def _relay(self, pool: WorkerPool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def forward() -> None:
            while True:
                message = await asyncio.wait_for(frames.read(reader, _commands), hosts.SILENCE_SECONDS)
                if not isinstance(_raise_on_shutdown(message), Heartbeat):
                    pool.send(frame(message))

        async def send_heartbeats() -> None:
            while not writer.is_closing():
                writer.write(frame(Heartbeat(pool.activity(), pool.training_error())))
                await asyncio.sleep(hosts.HEARTBEAT_SECONDS)

        await race(forward(), pool.listen(lambda answer: writer.write(frame(answer))), send_heartbeats())

    async def _join(self) -> tuple[Streams, WorkerSpec]:
        cluster, cause = self._cluster, "it has not answered"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(cluster.seconds):
                while True:
                    try:
                        return await self._handshake()
                    except (OSError, WorkerCrashed) as error:  # includes the handshake's own timeouts
                        cause = str(error) or cause
                    await asyncio.sleep(_RETRY_SECONDS)
        raise LtserveError(
            f"host {cluster.host} tried for {cluster.seconds} s to join host 0 at {cluster.address}:{cluster.port}: "
            f"{cause}; if it runs, its log says who else is missing"
        )

    async def _handshake(self) -> tuple[Streams, WorkerSpec]:
        cluster, package, nonce = self._cluster, self._package, secrets.token_bytes(32)
        connecting = asyncio.open_connection(cluster.address, cluster.port)
        reader, writer = await asyncio.wait_for(connecting, hosts.HANDSHAKE_SECONDS)
        try:
            async with asyncio.timeout(_ASSIGNMENT_SECONDS):
                challenge = await frames.read(reader, _challenges, hosts.HANDSHAKE_BYTES)
                proof = hosts.proof(cluster.secret, "host", challenge.nonce)
                writer.write(frame(Hello(cluster.host, cluster.hosts, package.model_digest, nonce, proof)))
                reply = _raise_on_shutdown(await frames.read(reader, _replies, hosts.HANDSHAKE_BYTES))
            assert isinstance(reply, Assignment)
            if not hmac.compare_digest(reply.proof, hosts.proof(cluster.secret, "front", nonce)):
                raise LtserveError(f"whatever listens at {cluster.address}:{cluster.port} does not know our secret")
        except BaseException:
            writer.close()
            raise
        place = replace(reply.spec.place, address=writer.get_extra_info("sockname")[0])
        return (reader, writer), replace(reply.spec, package=handle(package), threads=self._threads, place=place)


def _raise_on_shutdown(message: msgspec.Struct) -> msgspec.Struct:
    if isinstance(message, Shutdown):
        raise LtserveError(message.error) if message.error else _ShutdownRequested
    return message
