"""The front process's side of a cluster: gathering the other hosts for each generation, and talking to them."""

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
_greetings, _answers = msgspec.msgpack.Decoder(Hello), msgspec.msgpack.Decoder(Answer | Heartbeat)

log = logging.getLogger("ltserve")


class Host:
    def __init__(self, hello: Hello, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.hello, self._reader, self._writer = hello, reader, writer
        self._pulse = Heartbeat([Activity()], None)

    async def listen(self, hear: Callable[[Answer], None]) -> None:
        while True:
            try:
                async with asyncio.timeout(hosts.SILENCE_SECONDS):
                    message = await frames.read(self._reader, _answers)
            except TimeoutError:
                log.warning("Host %d has been silent for %d s", self.hello.host, hosts.SILENCE_SECONDS)
                raise frames.WorkerLost from None
            if isinstance(message, Heartbeat):
                self._pulse = message
                self.send(frame(message))
            else:
                hear(message)

    def send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)

    def activity(self) -> list[Activity]:
        return self._pulse.activity

    def fault(self) -> str | None:
        return self._pulse.fault

    def close(self) -> None:
        """The host then ends its workers, and comes back."""
        self._writer.close()


class Rendezvous:
    def __init__(self, cluster: Cluster, model_digest: str) -> None:
        self._cluster, self._model_digest = cluster, model_digest
        self._listener, self._store = self._listen(cluster.port), socket.socket()
        self._present: dict[int, Host] = {}
        self._refused = ""
        self._bound = self._listener.getsockname()[0]
        if ipaddress.ip_address(self._bound).is_loopback and cluster.address not in (self._bound, "localhost"):
            log.warning(
                "%s is %s here, which no other machine can reach; set MASTER_ADDR", cluster.address, self._bound
            )

    def place(self, spec: WorkerSpec) -> WorkerSpec:
        """For a new generation. Its ranks find each other in a store of their own, so none can meet an earlier one."""
        self._store.close()
        for host in self._present.values():
            host.close()
        self._store, self._present = self._listen(0), {}
        address, port = self._store.getsockname()[:2]
        return replace(
            spec, place=replace(spec.place, address=address, store=(address, port), store_fd=self._store.fileno())
        )

    async def gather(self, spec: WorkerSpec) -> list[Host]:
        cluster, arrived, loop = self._cluster, asyncio.Event(), asyncio.get_running_loop()

        async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if not (host := await self._greet(reader, writer)) or not server.is_serving():
                return writer.close()
            if earlier := self._present.get(host.hello.host):
                earlier.close()
            self._present[host.hello.host] = host
            return arrived.set()

        server, deadline = await asyncio.start_server(greet, sock=self._listener.dup()), loop.time() + cluster.seconds
        with contextlib.closing(server):
            while missing := [str(host) for host in range(1, cluster.hosts) if host not in self._present]:
                awaited = f"host {', '.join(missing)} of {cluster.hosts}, at {self._bound}:{cluster.port}"
                if (left := deadline - loop.time()) <= 0:
                    raise LtserveError(f"waited {cluster.seconds} s in vain for {awaited}{self._refused}")
                log.info("Waiting for %s", awaited)
                arrived.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(arrived.wait(), min(left, _REMINDER_SECONDS))
        each = spec.place.neighbours[1]
        for number, host in self._present.items():
            place = replace(spec.place, neighbours=(number * each, (number + 1) * each), store_fd=None)
            host.send(
                frame(Assignment(replace(spec, place=place), hosts.proof(cluster.secret, "front", host.hello.nonce)))
            )
        return [host for _, host in sorted(self._present.items())]

    def dismiss(self, fault: str | None) -> None:
        for host in self._present.values():
            host.send(frame(Shutdown(fault)))
            host.close()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Host | None:
        cluster, nonce = self._cluster, secrets.token_bytes(32)
        writer.write(frame(Challenge(nonce)))
        try:
            hello = await asyncio.wait_for(
                frames.read(reader, _greetings, hosts.GREETING_BYTES), hosts.GREETING_SECONDS
            )
        except (frames.WorkerLost, TimeoutError):
            return None
        if not hmac.compare_digest(hello.proof, hosts.proof(cluster.secret, "host", nonce)):
            fault = "its --worker-secret differs from host 0's"
        elif hello.hosts != cluster.hosts or not 0 < hello.host < cluster.hosts:
            fault = f"it is host {hello.host} of {hello.hosts}, and host 0 counts {cluster.hosts}"
        elif hello.model_digest != self._model_digest:
            fault = "its model, layout or release differs from host 0's; copy the same package to every host"
        else:
            return Host(hello, reader, writer)
        self._refused = f"; one from {writer.get_extra_info('peername')[0]} was refused: {fault}"
        log.warning("Refused a host: %s", fault)
        writer.write(frame(Shutdown(f"this host was refused: {fault}")))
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
