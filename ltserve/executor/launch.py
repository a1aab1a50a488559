"""Starts the ranks of a distributed job, and ends them all when one fails. Under torchrun it starts just one."""

import os
import select
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ltserve.compile import builds
from ltserve.host import accelerators, allocator, children
from ltserve.package import sources
from ltserve.package.reader import Package, language_model
from ltserve.spec.distributed import FileRendezvous, RankJob
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import MAX_RANKS, CpMode, DataParallelism, Layout, Shard, Wire
from ltserve.spec.options import SIXTEEN_BIT, BuildSpec
from ltserve.spec.step import FatalError

_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",  # torch's threads take turns with the kernels'
    "OMP_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "RUST_LOG": "error",  # torchft's log level, which has no "off"
    **allocator.ENVIRONMENT,
    **accelerators.ENVIRONMENT,
}
_REAP_SECONDS = 30


def under_torchrun() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def needs_ranks(dp: int | None, cp: int | None, shard: Shard | None, *, full: bool) -> bool:
    """Whether a job needs torch.distributed. Any other job runs in an engine's workers."""
    return (dp or 1) * (cp or 1) > 1 or bool(shard) or full


def data_parallelism(layout: Layout, dp: int | None, cp: int | None, shard: Shard | None) -> DataParallelism:
    """Under torchrun, --dp defaults to as many copies of the model as the ranks make."""
    per_copy = layout.size * (cp or 1)
    if under_torchrun():
        given = {name: os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")}
        if not (all(given.values()) and given["RANK"].isdecimal() and given["WORLD_SIZE"].isdecimal()):
            raise LtserveError(f"WORLD_SIZE is set, so the rest of torchrun's variables must be too; they are {given}")
        ranks = int(given["WORLD_SIZE"])
        if (dp := dp or max(1, ranks // per_copy)) * per_copy != ranks:
            sizes = f"--dp {dp} x --cp {cp or 1} x --pp {layout.pp} x --tp {layout.tp}"
            raise LtserveError(f"torchrun started {ranks} ranks, and {sizes} needs {dp * per_copy}")
    check_size(layout, parallelism := DataParallelism(dp or 1, cp or 1, shard))
    return parallelism


def with_modes(parallelism: DataParallelism, cp_mode: CpMode | None, wire: Wire | None) -> DataParallelism:
    if cp_mode and parallelism.cp == 1:
        raise LtserveError("--cp-mode needs --cp 2 or more")
    if wire and parallelism.dp_cp_size == 1:
        raise LtserveError("--wire is for the traffic between the ranks of --dp and --cp, and there is only one")
    return replace(parallelism, cp_mode=cp_mode, wire=wire)


def check_size(layout: Layout, parallelism: DataParallelism) -> None:
    if (ranks := layout.size * parallelism.dp_cp_size) > MAX_RANKS:
        raise LtserveError(f"--dp, --cp, --pp and --tp make {ranks} ranks, and the limit is {MAX_RANKS}")


def layout_of(spec: BuildSpec) -> Layout:
    return spec.layout(Package.open(Path(spec.model)).manifest.layout if sources.kind_of(spec) == "package" else None)


def run(job: RankJob) -> str:
    """Returns rank 0's result. A first signal makes it save a resume point, and a second kills every rank."""
    ranks = 1 if under_torchrun() else layout_of(job.spec).size * job.parallelism.dp_cp_size
    job = replace(job, spec=_loadable(job.spec))
    with ExitStack() as stack:
        file = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous"))
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        for rank in range(ranks):
            job = job if under_torchrun() else replace(job, rendezvous=FileRendezvous(file, rank, ranks))
            processes.append(children.spawn("ltserve.finetuning.ranks", job, stdout=subprocess.PIPE, env=_ENVIRONMENT))

        def stop(number: int, _: object) -> None:
            for signum in signal.SIGINT, signal.SIGTERM:
                signal.signal(signum, abandon)
            processes[0].send_signal(signal.SIGTERM)

        def abandon(*_: object) -> None:
            raise LtserveError("ended at once; the same command resumes")

        for number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, number, signal.signal(number, stop))
        return _answers(processes)[0]


def _loadable(spec: BuildSpec) -> BuildSpec:
    """Ranks read a checkpoint themselves. What must be quantized, or built by a user's code, is compiled first."""
    kind = sources.kind_of(spec)
    if kind == "hub" and spec.quant in (None, *SIXTEEN_BIT):
        return replace(spec, revision=sources.hub_commit(spec.model, spec.revision))
    if kind == "folder" and spec.quant in (None, *SIXTEEN_BIT):
        return spec
    compiled = builds.prebuilt(replace(spec, tp=None, pp=None, ep=None, kv_dtype=None)) or builds.get_or_build(spec)
    package = language_model(compiled, "fine-tuning")
    package.native()  # refuses a package that this machine cannot run
    built = package.manifest.target.device  # a package stays on its device, as in a worker
    return replace(spec, model=package.name, revision=None, quant=None, calibrate=None, device=built)


def _answers(processes: list[subprocess.Popen[bytes]]) -> dict[int, str]:
    """Waits for each rank's result. The ranks' own deadlines bound the wait."""
    waiting = {process.stdout: rank for rank, process in enumerate(processes) if process.stdout}
    answers: dict[int, str] = {}
    while waiting:
        pipe = select.select(list(waiting), [], [])[0][0]
        rank = waiting.pop(pipe)
        if not (reply := pipe.read()):
            if (status := processes[rank].wait(_REAP_SECONDS)) == -signal.SIGTERM:
                raise LtserveError("stopped before the next step; the same command resumes")
            raise LtserveError(
                f"a rank ended with status {status}; if it printed no error above, it was killed, perhaps for lack "
                "of memory. The same command resumes"
            )
        if isinstance(answer := msgspec.json.decode(reply, type=str | FatalError), FatalError):
            raise LtserveError(answer.message)
        answers[rank] = answer
    return answers


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    """Stops every rank before killing any, so that none reports a peer's death as an error."""
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in processes:
            process.send_signal(number)
    for process in processes:
        with process:
            process.wait(_REAP_SECONDS)
