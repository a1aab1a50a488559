"""A worker's life: load, say so, then answer each message until the front process hangs up."""

import gc
import socket
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import msgspec
import torch

from ltserve.host import allocator
from ltserve.host.usage import usage
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.package.pt2 import Pt2
from ltserve.package.reader import AnyPackage, Package, package_in
from ltserve.parallel.mesh import connect
from ltserve.profiling.ledger import Account
from ltserve.spec.call import Array, Call, Returned
from ltserve.spec.errors import LtserveError
from ltserve.spec.memory import MeasureMemory, MemoryReadings, OutOfMemory
from ltserve.spec.request import Sampling
from ltserve.spec.step import (
    BlockTable,
    Chunk,
    FatalError,
    Masks,
    Ready,
    SampleRequest,
    StepPlan,
    StepResult,
    WorkerSpec,
    frame,
)
from ltserve.spec.training import BeginJob, SaveResult, SaveState, TrainResult
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.arena import Arena
from ltserve.worker.channel import Channel, ServingFault, read_frame
from ltserve.worker.disk import DiskWaits
from ltserve.worker.feeds import GpuInputBuilder, InputBuilder
from ltserve.worker.gpu_memory import GpuAccount, GpuArena
from ltserve.worker.graphs import Graphs, load_kernels
from ltserve.worker.jobs import JobSlot
from ltserve.worker.meter import Meter
from ltserve.worker.pages import Pages
from ltserve.worker.steps import ModelRunner
from ltserve.worker.tensor_graph import TensorGraph

Items = list[list[Array]]
Answers = Callable[[], msgspec.Struct]  # waits for the next message that needs one

_decoder = msgspec.msgpack.Decoder(Call | MeasureMemory)


def serve(spec: WorkerSpec, connection: socket.socket) -> None:
    with ExitStack() as lasting:
        try:
            ready, answer = _load(package_in(Pt2(spec.package_fd, spec.package_name)), spec, connection, lasting)
        except (LtserveError, OSError) as error:
            connection.sendall(frame(FatalError(str(error))))
            return
        except torch.OutOfMemoryError as error:
            cause = f"the GPU has too little free memory; lower --memory, or end what else uses it. {error!s:.300}"
            connection.sendall(frame(FatalError(cause)))
            return
        gc.freeze()  # torch's objects are many, and a collection that walks them stalls a step
        gc.enable()
        connection.sendall(frame(ready))
        while True:
            connection.sendall(frame(answer()))


def _load(
    package: AnyPackage, spec: WorkerSpec, connection: socket.socket, lasting: ExitStack
) -> tuple[Ready, Answers]:
    if package.digest != spec.package_digest:
        raise LtserveError(f"{package.name} was overwritten in place while in use; replace a package by renaming")
    if not isinstance(package, Package):
        torch.set_num_threads(spec.threads)
        account, graph = Account(), TensorGraph(package)
        return Ready("PyTorch's", graph.signature()), _calls(graph.answer, account, connection)
    target = package.native().platform.target
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would compete with them
    variant, account = load_kernels(package, spec.threads), Account()
    if package.manifest.kind == "embedding":
        from ltserve.worker.embedding import Encoding  # a language model's start need not wait for the tokenizers

        return Ready(variant), _calls(Encoding(package).answer, account, connection)
    ours = Device.open(target, spec.place.rank - spec.place.neighbours[0], spec.precision)
    lasting.enter_context(device.using(ours))
    if ours.cuda:
        account = GpuAccount(ours.place, spec.gpu_bytes)
        lasting.enter_context(torch.autograd.set_multithreading_enabled(False))  # a backward pass serves in its pauses
    return Ready(target.arch or variant, runtime=account.runtime), _steps(package, spec, account, connection)


def _steps(package: Package, spec: WorkerSpec, account: Account, connection: socket.socket) -> Answers:
    graphs, disk = Graphs(package, spec.place.rank), DiskWaits(connection)
    disk.loaded()  # the wait for the other ranks is not the disk's doing
    mesh = connect(package.manifest.layout, spec.place)
    adapters = AdapterCache(graphs.native, mesh.rank, spec.adapter_slots, spec.host_slots, spec.slot_floats)
    pages, host = Pages(graphs.rank, spec.blocks + graphs.device.gpu), Pages(graphs.rank, spec.host_blocks, device.HOST)
    fed, sizes = (graphs, pages.tensors, adapters.slots), (spec.max_sequences, spec.table_width)
    feed = GpuInputBuilder(*fed, *sizes, capturable=mesh.stage.capturable) if graphs.device.gpu else InputBuilder(*fed)
    runner = ModelRunner(graphs, feed, adapters, pages, host, package.manifest.vocab_size, mesh, disk)
    tables = [BlockTable(0, [0]) for _ in graphs.native.windows]
    runner.run(StepPlan(-1, [Chunk(-1, 0, [0], tables, SampleRequest(Sampling()))]), lambda: Masks({}))
    arena = (
        GpuArena(graphs.rank.weight_bytes + pages.resident() + adapters.own.region.resident(), account)
        if graphs.device.cuda
        else Arena(spec.arena_bytes, spec.step_bytes, account)
    )
    meter = Meter(account, arena, graphs, adapters, pages, host)

    def run(message: StepPlan | MeasureMemory) -> StepResult | MemoryReadings:
        if isinstance(message, MeasureMemory):
            return MemoryReadings([meter.read(message.kernels)])
        return arena.step(lambda plan: runner.run(plan, channel.masks), message)

    channel: Channel = Channel(connection, run, spec.train_share, mesh)
    job = JobSlot(package, graphs, mesh, arena, channel, adapters)

    def answer() -> TrainResult:
        try:
            order = channel.next_order()
            with disk.waiting() if isinstance(order, BeginJob | SaveState | SaveResult) else nullcontext():
                return job.execute(order)
        except (ServingFault, Exception) as error:
            if not arena.ran_out(error):
                raise
            connection.sendall(frame(OutOfMemory(mesh.rank, meter.read(), isinstance(error, ServingFault))))
            raise SystemExit from None

    return answer


def _calls(run: Callable[[Items], Items], account: Account, connection: socket.socket) -> Answers:
    """Such a model's tensors are torch's own business, so its weights are told by what loading them took."""
    DiskWaits(connection).loaded()
    allocator.trim()
    weights = max(0, usage().private - account.runtime)

    def answer() -> Returned | MemoryReadings:
        message = _decoder.decode(read_frame(connection))
        if isinstance(message, MeasureMemory):
            return MemoryReadings([account.read({"weights": weights})])
        try:
            return Returned(run(message.items))
        except RuntimeError as error:  # how a graph refuses a value, such as an index out of range
            return Returned([], f"{error!s:.500}")

    return answer
