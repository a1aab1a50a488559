"""Changes that would make a workload fit, cheapest first."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ltserve.profiling.forecast import Workload, forecast
from ltserve.profiling.overheads import MIB
from ltserve.profiling.shape import ModelShape
from ltserve.spec.options import BuildSpec, EngineOptions

Outline = Callable[[list[BuildSpec]], list[ModelShape | str]]

_MAX_MIB = 1 << 30
_REDUCIBLE = (  # each option, its field in the workload, and its smallest useful value
    ("--max-num-seqs", "sequences", 1),
    ("--max-adapters", "adapters", 1),
    ("--max-model-len", "tokens", 256),
    ("--train-tokens", "train_tokens", 64),
    ("--rank", "train_rank", 1),
)


def advise(
    spec: BuildSpec, shape: ModelShape, options: EngineOptions, work: Workload, outline: Outline
) -> Iterator[tuple[str, int]]:
    """Yields each change with the peak after it.

    Formats that barely change answers come first, then less work, then 4 bits, and last more hardware.
    """

    def peak(shape: ModelShape = shape, options: EngineOptions = options, **changes: int) -> int:
        """The planned peak, or 0 if the workload does not fit."""
        options = replace(options, max_adapters=changes.get("adapters", options.max_adapters))
        plan = forecast(shape, options, replace(work, **changes))
        return 0 if plan.fault else plan.peak

    def reduced(flag: str, field: str, least: int, shape: ModelShape = shape) -> tuple[str, int]:
        """The largest value of `field` that fits."""
        values = range(least, getattr(work, field) or 0)
        count = bisect_left(values, True, key=lambda value: not peak(shape, options, **{field: value}))
        return (f"{flag} {values[count - 1]}", peak(shape, options, **{field: values[count - 1]})) if count else ("", 0)

    def more_memory(options: EngineOptions = options) -> tuple[str, int]:
        size = _least(lambda size: peak(options=replace(options, memory=size)))
        return f"--memory {size // MIB}MiB", peak(options=replace(options, memory=size))

    def more_for_training() -> tuple[str, int]:
        size = _least(lambda size: peak(options=replace(options, memory=4 * _MAX_MIB * MIB, train_memory=size)))
        if found := peak(options=replace(options, train_memory=size)):
            return f"--train-memory {size // MIB}MiB", found
        more, found = more_memory(replace(options, train_memory=size))
        return f"--train-memory {size // MIB}MiB {more}", found

    builds = _builds(spec, shape)
    outlined = zip(builds, outline(list(builds.values())) if builds else [], strict=True)
    shapes = {flags: replace(other, draft=shape.draft) for flags, other in outlined if isinstance(other, ModelShape)}
    peaks = {flags: peak(other) for flags, other in shapes.items()}

    def first(*candidates: str) -> list[tuple[str, int]]:
        return [(flags, peaks[flags]) for flags in candidates if peaks.get(flags)][:1]

    def less_work(flag: str, field: str, least: int) -> tuple[str, int]:
        """Adds int8 if neither that nor less work is enough alone."""
        if (alone := reduced(flag, field, least))[1] or peaks.get("--quant int8", True):
            return alone
        return reduced(f"--quant int8 {flag}", field, least, shapes["--quant int8"])

    changes = [
        ("--host-memory 0", options.host_memory and peak(options=replace(options, host_memory=0))),
        ("--text-only", peak(replace(shape, tower=None)) if shape.tower else 0),
        ("no --draft-model", peak(replace(shape, draft=None)) if shape.draft else 0),
        *(first("--kv-dtype fp8") + first("--quant int8") or first("--quant int8 --kv-dtype fp8")),
        *(less_work(*each) for each in _REDUCIBLE),
        *first("--quant nvfp4", "--quant nvfp4 --kv-dtype fp8"),
        *first(*(flags for flags in builds if flags.startswith("--tp"))),
        more_memory(),
    ]
    if options.train_memory is not None and not changes[-1][1]:
        changes.append(more_for_training())
    return ((change, size) for change, size in changes if size)


def _least(fits: Callable[[int], int]) -> int:
    """The least size, in whole MiB, that fits."""
    return MIB * (1 + bisect_left(range(1, _MAX_MIB), True, key=lambda size: bool(fits(size * MIB))))


def _builds(spec: BuildSpec, shape: ModelShape) -> dict[str, BuildSpec]:
    builds = {}
    for quant in (None, "int8", "nvfp4"):
        for kv_dtype in (None,) if shape.key_bias else (None, "fp8"):
            if (quant or kv_dtype) and quant != shape.quant and kv_dtype != shape.kv_dtype:
                flags = [f"--quant {quant}"] * bool(quant) + ["--kv-dtype fp8"] * bool(kv_dtype)
                builds[" ".join(flags)] = replace(spec, quant=quant or spec.quant, kv_dtype=kv_dtype or spec.kv_dtype)
    if shape.target.arch:  # on a CPU, more ranks only take more memory
        builds |= {f"--tp {shape.layout.tp * times}": replace(spec, tp=shape.layout.tp * times) for times in (2, 4)}
    return builds
