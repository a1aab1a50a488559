"""A worker's life: load, say so, then answer each step until the front process hangs up."""

import gc
import socket

import msgspec
import torch

from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Sampling
from ltserve.spec.step import FRAME_HEADER, Chunk, Draw, Ready, Refusal, StepPlan, WorkerSpec, frame
from ltserve.worker.graphs import Graphs, load_kernels
from ltserve.worker.steps import Stepper


def serve(spec: WorkerSpec, channel: socket.socket) -> None:
    try:
        stepper, variant = _load(spec)
    except (LtserveError, OSError) as error:
        channel.sendall(frame(Refusal(str(error))))
        return
    gc.freeze()  # torch's objects are many, and a collection that walks them stalls a step
    gc.enable()
    channel.sendall(frame(Ready(variant)))
    plans, decoder = channel.makefile("rb"), msgspec.msgpack.Decoder(StepPlan)
    while len(header := plans.read(FRAME_HEADER.size)) == FRAME_HEADER.size:
        plan = decoder.decode(plans.read(*FRAME_HEADER.unpack(header)))
        channel.sendall(frame(stepper.run(plan)))


def _load(spec: WorkerSpec) -> tuple[Stepper, str]:
    package = Package(spec.package_fd, spec.package_name)
    if package.digest != spec.package_digest:
        raise LtserveError(f"{package.name} was overwritten in place while in use; replace a package by renaming")
    native = package.native()
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would compete with them
    variant = load_kernels(package, spec.threads)
    stepper = Stepper(Graphs(package, native), spec.blocks, package.manifest.vocab_size)
    stepper.run(StepPlan(-1, [Chunk(-1, 0, [0], [0], Draw(Sampling()))]))
    return stepper, variant
