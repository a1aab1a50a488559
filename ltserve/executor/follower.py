"""A host other than the first. It runs its ranks for the front process, one generation after another."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import signal

import msgspec
from msgspec.structs import replace

from ltserve.executor import frames
from ltserve.executor.pool import WorkerPool
from ltserve.host.tasks import race
from ltserve.package.reader import Package
from ltserve.profiling import capacity
from ltserve.spec import hosts
from ltserve.spec.errors import LtserveError
from ltserve.spec.hosts import Assignment, Challenge, Heartbeat, Hello, Shutdown
from ltserve.spec.layout import Cluster
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.step import Masks, StepPlan, WorkerSpec, frame
from ltserve.spec.training import TrainCommand

_RETRY_SECONDS = 0.2
_ASSIGNMENT_SECONDS = 30  # then the connection may be dead, and we make another
_challenges, _replies = msgspec.msgpack.Decoder(Challenge), msgspec.msgpack.Decoder(Assignment | Shutdown)
_orders = msgspec.msgpack.Decoder(StepPlan | Masks | MeasureMemory | TrainCommand | Heartbeat | Shutdown)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
log = logging.getLogger("ltserve")


class _ShutdownRequested(Exception):
    pass


class Follower:
    def __init__(self, package: Package, cluster: Cluster, threads: int | None) -> None:
        self._package, self._cluster = package, cluster
        self._threads = capacity.threads_each(threads, capacity.ranks_each(package.manifest.layout, cluster))
        package.native()  # a misfit is told here, on the host that has it
        self._working = asyncio.Lock()

    async def run(self, drain_seconds: float) -> None:
        """Until the front process dismisses us, or a signal."""
        signals = asyncio.Semaphore(0)
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        with contextlib.suppress(_ShutdownRequested):
            await race(self._follow(), self._drain_on(signals, drain_seconds))

    async def _drain_on(self, signals: asyncio.Semaphore, seconds: float) -> None:
        """A launcher signals every host at once, and the front process needs us while it drains."""
        await signals.acquire()
        await race(self._working.acquire(), signals.acquire(), asyncio.sleep(seconds + 2))

    async def _follow(self) -> None:
        while True:
            streams, spec = await self._join()
            log.info("Running ranks %d to %d", spec.place.neighbours[0], spec.place.neighbours[1] - 1)
            async with self._working:
                with contextlib.closing(WorkerPool(spec)) as pool, contextlib.suppress(frames.WorkerLost, TimeoutError):
                    try:
                        await self._relay(pool, *streams)
                    finally:
                        streams[1].transport.abort()
            log.warning("This generation of workers has ended; joining the next")

    async def _relay(self, pool: WorkerPool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def execute() -> None:
            while True:
                message = _unless_dismissed(await asyncio.wait_for(frames.read(reader, _orders), hosts.SILENCE_SECONDS))
                if not isinstance(message, Heartbeat):
                    pool.send(frame(message))

        async def pulse() -> None:
            while not writer.is_closing():
                writer.write(frame(Heartbeat(pool.activity(), pool.fault())))
                await asyncio.sleep(hosts.HEARTBEAT_SECONDS)

        await race(execute(), pool.listen(lambda answer: writer.write(frame(answer))), pulse())

    async def _join(self) -> tuple[Streams, WorkerSpec]:
        cluster, cause = self._cluster, "it has not answered"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(cluster.seconds):
                while True:
                    try:
                        return await self._greet()
                    except (OSError, frames.WorkerLost) as error:  # a step's own timeout too
                        cause = str(error) or cause
                    await asyncio.sleep(_RETRY_SECONDS)
        raise LtserveError(
            f"host {cluster.host} tried for {cluster.seconds} s to join host 0 at {cluster.address}:{cluster.port}: "
            f"{cause}; if it runs, its log says who else is missing"
        )

    async def _greet(self) -> tuple[Streams, WorkerSpec]:
        cluster, package, nonce = self._cluster, self._package, secrets.token_bytes(32)
        connecting = asyncio.open_connection(cluster.address, cluster.port)
        reader, writer = await asyncio.wait_for(connecting, hosts.GREETING_SECONDS)
        try:
            async with asyncio.timeout(_ASSIGNMENT_SECONDS):
                challenge = await frames.read(reader, _challenges, hosts.GREETING_BYTES)
                proof = hosts.proof(cluster.secret, "host", challenge.nonce)
                writer.write(frame(Hello(cluster.host, cluster.hosts, package.model_digest, nonce, proof)))
                reply = _unless_dismissed(await frames.read(reader, _replies, hosts.GREETING_BYTES))
            assert isinstance(reply, Assignment)
            if not hmac.compare_digest(reply.proof, hosts.proof(cluster.secret, "front", nonce)):
                raise LtserveError(f"whatever listens at {cluster.address}:{cluster.port} does not know our secret")
        except BaseException:
            writer.close()
            raise
        place = replace(reply.spec.place, address=writer.get_extra_info("sockname")[0])
        ours = {"package_fd": package.fd, "package_name": package.name, "package_digest": package.digest}
        return (reader, writer), replace(reply.spec, **ours, threads=self._threads, place=place)


def _unless_dismissed(message: msgspec.Struct) -> msgspec.Struct:
    if isinstance(message, Shutdown):
        raise LtserveError(message.fault) if message.fault else _ShutdownRequested
    return message
