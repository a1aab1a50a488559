"""A worker's life: load, say so, then answer each step and order until the front process hangs up."""

import gc
import socket

import torch

from ltserve.package.reader import Package
from ltserve.parallel.mesh import Mesh, connect
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Sampling
from ltserve.spec.step import Chunk, Draw, Ready, Refusal, StepPlan, WorkerSpec, frame
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.channel import Channel
from ltserve.worker.graphs import Graphs, load_kernels
from ltserve.worker.jobs import JobSlot
from ltserve.worker.steps import Stepper


def serve(spec: WorkerSpec, connection: socket.socket) -> None:
    try:
        package = Package(spec.package_fd, spec.package_name)
        graphs, mesh, stepper, variant = _load(package, spec)
    except (LtserveError, OSError) as error:
        connection.sendall(frame(Refusal(str(error))))
        return
    gc.freeze()  # torch's objects are many, and a collection that walks them stalls a step
    gc.enable()
    connection.sendall(frame(Ready(variant)))
    channel = Channel(connection, stepper.run, spec.train_share, mesh)
    job = JobSlot(package, graphs, mesh, spec.train_bytes, channel)
    while True:
        connection.sendall(frame(job.obey(channel.next_order())))


def _load(package: Package, spec: WorkerSpec) -> tuple[Graphs, Mesh, Stepper, str]:
    if package.digest != spec.package_digest:
        raise LtserveError(f"{package.name} was overwritten in place while in use; replace a package by renaming")
    native = package.native()
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would compete with them
    variant = load_kernels(package, spec.threads)
    graphs, mesh = Graphs(package, spec.place.rank), connect(package.manifest.layout, spec.place)
    adapters = AdapterCache(native, mesh.rank, spec.adapter_slots, spec.slot_floats)
    stepper = Stepper(graphs, adapters, spec.blocks, package.manifest.vocab_size, mesh)
    stepper.run(StepPlan(-1, [Chunk(-1, 0, [0], [0], Draw(Sampling()))]))
    return graphs, mesh, stepper, variant
