"""A worker's life: load, say so, then answer each message until the front process hangs up."""

import gc
import socket
from collections.abc import Callable
from functools import partial

import msgspec
import torch

from ltserve.package.pt2 import Pt2
from ltserve.package.reader import AnyPackage, Package, package_in
from ltserve.parallel.mesh import connect
from ltserve.spec.call import Array, Call, Returned
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Sampling
from ltserve.spec.step import Chunk, Draw, Ready, Refusal, StepPlan, WorkerSpec, frame
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.channel import Channel, read_frame
from ltserve.worker.graphs import Graphs, load_kernels
from ltserve.worker.jobs import JobSlot
from ltserve.worker.steps import Stepper
from ltserve.worker.tensor_graph import TensorGraph

Items = list[list[Array]]
Answers = Callable[[], msgspec.Struct]  # waits for the next message that needs one


def serve(spec: WorkerSpec, connection: socket.socket) -> None:
    try:
        ready, answer = _load(package_in(Pt2(spec.package_fd, spec.package_name)), spec, connection)
    except (LtserveError, OSError) as error:
        connection.sendall(frame(Refusal(str(error))))
        return
    gc.freeze()  # torch's objects are many, and a collection that walks them stalls a step
    gc.enable()
    connection.sendall(frame(ready))
    while True:
        connection.sendall(frame(answer()))


def _load(package: AnyPackage, spec: WorkerSpec, connection: socket.socket) -> tuple[Ready, Answers]:
    if package.digest != spec.package_digest:
        raise LtserveError(f"{package.name} was overwritten in place while in use; replace a package by renaming")
    if not isinstance(package, Package):
        torch.set_num_threads(spec.threads)
        graph = TensorGraph(package)
        return Ready("PyTorch's", graph.signature()), partial(_answer_call, graph.answer, connection)
    native = package.native()
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would compete with them
    ready = Ready(load_kernels(package, spec.threads))
    if package.manifest.kind == "embedding":
        from ltserve.worker.embedding import Encoding  # a language model's start need not wait for the tokenizers

        return ready, partial(_answer_call, Encoding(package).answer, connection)
    graphs, mesh = Graphs(package, spec.place.rank), connect(package.manifest.layout, spec.place)
    adapters = AdapterCache(native, mesh.rank, spec.adapter_slots, spec.slot_floats)
    stepper = Stepper(graphs, adapters, spec.blocks, package.manifest.vocab_size, mesh)
    stepper.run(StepPlan(-1, [Chunk(-1, 0, [0], [0], Draw(Sampling()))]))
    channel = Channel(connection, stepper.run, spec.train_share, mesh)
    job = JobSlot(package, graphs, mesh, spec.train_bytes, channel)
    return ready, lambda: job.obey(channel.next_order())


def _answer_call(answer: Callable[[Items], Items], connection: socket.socket) -> Returned:
    call = msgspec.msgpack.decode(read_frame(connection), type=Call)
    try:
        return Returned(answer(call.items))
    except RuntimeError as error:  # how a graph refuses a value, such as an index out of range
        return Returned([], f"{error!s:.500}")
