"""The front process's side of a cluster: it gathers the other hosts whenever workers start, and talks to them."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ltserve.executor import frames
from ltserve.executor.worker import Answer
from ltserve.spec import hosts
from ltserve.spec.errors import LtserveError
from ltserve.spec.hosts import Activity, Assignment, Challenge, Heartbeat, Hello, Shutdown
from ltserve.spec.layout import Cluster
from ltserve.spec.step import WorkerSpec, frame

_REMINDER_SECONDS = 15
_hellos, _answers = msgspec.msgpack.Decoder(Hello), msgspec.msgpack.Decoder(Answer | Heartbeat)

log = logging.getLogger("ltserve")


class Host:
    def __init__(self, hello: Hello, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.hello, self._reader, self._writer = hello, reader, writer
        self._heartbeat = Heartbeat([Activity()], None)

    async def listen(self, on_answer: Callable[[Answer], None]) -> None:
        while True:
            try:
                async with asyncio.timeout(hosts.SILENCE_SECONDS):
                    message = await frames.read(self._reader, _answers)
            except TimeoutError:
                log.warning("Host %d has been silent for %d s", self.hello.host, hosts.SILENCE_SECONDS)
                raise frames.WorkerCrashed from None
            if isinstance(message, Heartbeat):
                self._heartbeat = message
                self.send(frame(message))
            else:
                on_answer(message)

    def send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)

    def activity(self) -> list[Activity]:
        return self._heartbeat.activity

    def training_error(self) -> str | None:
        return self._heartbeat.training_error

    def close(self) -> None:
        """Disconnects, which makes the host end its workers and join again."""
        self._writer.close()


class Rendezvous:
    def __init__(self, cluster: Cluster, model_digest: str) -> None:
        self._cluster, self._model_digest = cluster, model_digest
        self._listener, self._store = self._listen(cluster.port), socket.socket()
        self._joined: dict[int, Host] = {}
        self._refused = ""
        self._bound = self._listener.getsockname()[0]
        if ipaddress.ip_address(self._bound).is_loopback and cluster.address not in (self._bound, "localhost"):
            message = "%s is %s here, which no other machine can reach; set MASTER_ADDR"
            log.warning(message, cluster.address, self._bound)

    def prepare(self, spec: WorkerSpec) -> WorkerSpec:
        """Opens a new store for a new generation of workers, so that its ranks cannot meet those of an earlier one."""
        self._store.close()
        for host in self._joined.values():
            host.close()
        self._store, self._joined = self._listen(0), {}
        address, port = self._store.getsockname()[:2]
        place = replace(spec.place, address=address, store=(address, port), store_fd=self._store.fileno())
        return replace(spec, place=place)

    async def gather(self, spec: WorkerSpec) -> list[Host]:
        cluster, arrived, loop = self._cluster, asyncio.Event(), asyncio.get_running_loop()

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if not (host := await self._handshake(reader, writer)) or not server.is_serving():
                return writer.close()
            if earlier := self._joined.get(host.hello.host):
                earlier.close()
            self._joined[host.hello.host] = host
            return arrived.set()

        server, deadline = await asyncio.start_server(accept, sock=self._listener.dup()), loop.time() + cluster.seconds
        with contextlib.closing(server):
            while missing := [str(host) for host in range(1, cluster.hosts) if host not in self._joined]:
                awaited = f"host {', '.join(missing)} of {cluster.hosts}, at {self._bound}:{cluster.port}"
                if (left := deadline - loop.time()) <= 0:
                    raise LtserveError(f"waited {cluster.seconds} s in vain for {awaited}{self._refused}")
                log.info("Waiting for %s", awaited)
                arrived.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(arrived.wait(), min(left, _REMINDER_SECONDS))
        per_host = spec.place.local_ranks[1]
        for number, host in self._joined.items():
            place = replace(spec.place, local_ranks=(number * per_host, (number + 1) * per_host), store_fd=None)
            proof = hosts.proof(cluster.secret, "front", host.hello.nonce)
            host.send(frame(Assignment(replace(spec, place=place), proof)))
        return [host for _, host in sorted(self._joined.items())]

    def shut_down(self, error: str | None) -> None:
        for host in self._joined.values():
            host.send(frame(Shutdown(error)))
            host.close()

    async def _handshake(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Host | None:
        cluster, nonce = self._cluster, secrets.token_bytes(32)
        writer.write(frame(Challenge(nonce)))
        try:
            async with asyncio.timeout(hosts.HANDSHAKE_SECONDS):
                hello = await frames.read(reader, _hellos, hosts.HANDSHAKE_BYTES)
        except (frames.WorkerCrashed, TimeoutError):
            return None
        if not hmac.compare_digest(hello.proof, hosts.proof(cluster.secret, "host", nonce)):
            reason = "its --worker-secret differs from host 0's"
        elif hello.hosts != cluster.hosts or not 0 < hello.host < cluster.hosts:
            reason = f"it is host {hello.host} of {hello.hosts}, and host 0 counts {cluster.hosts}"
        elif hello.model_digest != self._model_digest:
            reason = "its model, layout or release differs from host 0's; copy the same package to every host"
        else:
            return Host(hello, reader, writer)
        self._refused = f"; one from {writer.get_extra_info('peername')[0]} was refused: {reason}"
        log.warning("Refused a host: %s", reason)
        writer.write(frame(Shutdown(f"this host was refused: {reason}")))
        return None

    def _listen(self, port: int) -> socket.socket:
        address = self._cluster.address
        try:
            return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        except OSError as error:
            raise LtserveError(
                f"cannot listen for other hosts on {address}:{port}: {error.strerror}; "
                "MASTER_ADDR must be this host's, and --worker-port free"
            ) from None
