"""A worker's main loop: load the model, send `Ready`, then answer each message until the front process hangs up."""

import gc
import socket
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import msgspec
import torch

from ltserve.host import allocator, topology
from ltserve.host.usage import usage
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.package.reader import AnyPackage, Package, language_model, reopen
from ltserve.parallel.mesh import connect
from ltserve.profiling.ledger import MemoryTracker
from ltserve.spec.call import Array, Call, CallResult
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import EncodedTile, EncodeTile
from ltserve.spec.memory import MeasureMemory, MemoryReadings, OutOfMemory
from ltserve.spec.step import FatalError, Masks, Ready, StepResult, WorkerSpec, frame, warm_up_plan
from ltserve.spec.training import BeginJob, SaveModel, SaveState, TrainResult
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.arena import Arena
from ltserve.worker.channel import Channel, ServingMessage, StepFailure, read_frame
from ltserve.worker.classification import ClassificationRunner
from ltserve.worker.disk import DiskWaits
from ltserve.worker.draft_model import DraftModel
from ltserve.worker.gpu_memory import GpuArena, GpuMemoryTracker
from ltserve.worker.graphs import Graphs, load_kernels
from ltserve.worker.inputs import input_builder
from ltserve.worker.jobs import JobExecutor
from ltserve.worker.pages import Pages
from ltserve.worker.profiler import WorkerProfiler
from ltserve.worker.steps import ModelRunner
from ltserve.worker.tensor_graph import TensorGraph
from ltserve.worker.tower import TowerRunner

Items = list[list[Array]]
Replier = Callable[[], msgspec.Struct]  # handles messages until it has a reply to send

_decoder = msgspec.msgpack.Decoder(Call | MeasureMemory)


def serve(spec: WorkerSpec, connection: socket.socket) -> None:
    with ExitStack() as stack:
        try:
            ready, answer = _load(reopen(spec.package), spec, connection, stack)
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


def _load(package: AnyPackage, spec: WorkerSpec, connection: socket.socket, stack: ExitStack) -> tuple[Ready, Replier]:
    if not isinstance(package, Package):
        torch.set_num_threads(spec.threads)
        tracker, graph = MemoryTracker(), TensorGraph(package)
        return Ready("PyTorch's", graph.signature()), _one_pass_model(graph.answer, tracker, connection)
    target = package.native().platform.target
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would compete with them
    first, end = spec.place.local_ranks
    local_rank = spec.place.rank - first
    cpus = [] if target.arch else topology.claim(local_rank, end - first, spec.threads)
    variant, tracker = load_kernels(package, spec.threads, cpus), MemoryTracker()
    if package.manifest.kind == "embedding":
        from ltserve.worker.embedding import EmbeddingRunner  # here, as importing the tokenizers is slow

        return Ready(variant), _one_pass_model(EmbeddingRunner(package).answer, tracker, connection)
    if package.manifest.kind == "classification":
        return Ready(variant), _one_pass_model(ClassificationRunner(package).answer, tracker, connection)
    rank_device = Device.open(target, spec.place.first_gpu + local_rank, spec.precision)
    stack.enter_context(device.using(rank_device))
    if rank_device.cuda:
        tracker = GpuMemoryTracker(rank_device.torch_device)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # steps run inside backward
    return Ready(target.arch or variant, runtime=tracker.runtime), _language_model(package, spec, tracker, connection)


def _language_model(package: Package, spec: WorkerSpec, tracker: MemoryTracker, connection: socket.socket) -> Replier:
    graphs, disk = Graphs(package, spec.place.rank), DiskWaits(connection)
    vocab_size, draft = package.manifest.vocab_size, None
    if spec.draft and spec.place.rank == 0:
        draft = DraftModel(language_model(reopen(spec.draft), "--draft-model"), graphs, vocab_size)
    disk.loaded()  # waiting for the other ranks is not a disk wait
    mesh = connect(package.manifest.layout, spec.place)
    adapters = AdapterCache(graphs.native, mesh.rank, spec.adapter_slots, spec.host_slots, spec.slot_floats)
    blocks = spec.blocks + graphs.device.gpu  # on a GPU, padding tokens use one extra block
    pages = Pages(graphs.rank.cache, blocks, lends=spec.lends_blocks)
    host = Pages(graphs.rank.cache, spec.host_blocks, device.HOST)
    sizes = spec.max_sequences, spec.table_width
    builder = input_builder(graphs, pages, adapters.slots, *sizes, capturable=mesh.tp_group.capturable)
    runner = ModelRunner(graphs, builder, adapters, pages, host, vocab_size, mesh, disk, draft)
    runner.run(warm_up_plan(len(graphs.native.windows)), lambda: Masks({}))
    weight_bytes = graphs.rank.weight_bytes + (draft.resident if draft else 0)
    arena: Arena | GpuArena
    if graphs.device.cuda:
        fixed = weight_bytes + adapters.on_device.region.resident() + pages.resident() * (not spec.lends_blocks)
        arena = GpuArena(fixed, spec.gpu_bytes, pages.resident() * spec.lends_blocks, tracker)
    else:
        arena = Arena(spec.arena_bytes, spec.step_bytes, tracker)
    tower = TowerRunner(package, graphs.native.tower) if graphs.native.tower and mesh.rank == 0 else None
    profiler = WorkerProfiler(tracker, arena, graphs, adapters, pages, host, draft, tower)

    def run(message: ServingMessage) -> StepResult | EncodedTile | MemoryReadings:
        if isinstance(message, EncodeTile):
            return arena.step(tower.run, message) if tower else EncodedTile()
        if isinstance(message, MeasureMemory):
            return MemoryReadings([profiler.read(message.kernels)])
        return arena.step(lambda plan: runner.run(plan, channel.masks), message)

    channel: Channel = Channel(connection, run, spec.train_share, mesh)
    job = JobExecutor(package, graphs, mesh, arena, channel, adapters)

    def answer() -> TrainResult:
        try:
            command = channel.next_command()
            with disk.waiting() if isinstance(command, BeginJob | SaveState | SaveModel) else nullcontext():
                return job.execute(command)
        except (StepFailure, Exception) as error:
            if not arena.is_out_of_memory(error):
                raise
            connection.sendall(frame(OutOfMemory(mesh.rank, profiler.read(), isinstance(error, StepFailure))))
            raise SystemExit from None

    return answer


def _one_pass_model(run: Callable[[Items], Items], tracker: MemoryTracker, connection: socket.socket) -> Replier:
    """Serves a model that answers in one pass. Torch owns its tensors, so its weights' size is what loading took."""
    DiskWaits(connection).loaded()
    allocator.trim()
    weights = max(0, usage().private - tracker.runtime)

    def answer() -> CallResult | MemoryReadings:
        message = _decoder.decode(read_frame(connection))
        if isinstance(message, MeasureMemory):
            return MemoryReadings([tracker.read({"weights": weights})])
        try:
            return CallResult(run(message.items))
        except RuntimeError as error:  # a graph raises this for a bad value, such as an index out of range
            return CallResult([], f"{error!s:.500}")

    return answer
