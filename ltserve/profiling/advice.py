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
) -> Iterator[str]:
    """Formats that barely change answers come first, then less work, then 4 bits, and last more hardware."""

    def fits(shape: ModelShape = shape, options: EngineOptions = options, **changes: int) -> bool:
        options = replace(options, max_adapters=changes.get("adapters", options.max_adapters))
        return not forecast(shape, options, replace(work, **changes)).fault

    def largest(field: str, least: int) -> int:
        """The largest value of `field` that fits, or 0 if not even `least` does."""
        values = range(least, getattr(work, field) or 0)
        count = bisect_left(values, True, key=lambda value: not fits(shape, options, **{field: value}))
        return values[count - 1] if count else 0

    def with_draft(other: ModelShape) -> ModelShape:
        return replace(other, draft=shape.draft)

    builds = _builds(spec, shape)
    shapes = zip(builds, outline(list(builds.values())) if builds else [], strict=True)
    fitting = [flags for flags, other in shapes if isinstance(other, ModelShape) and fits(with_draft(other))]

    def first(*candidates: str) -> list[str]:
        return [flags for flags in candidates if flags in fitting][:1]

    if options.host_memory and fits(options=replace(options, host_memory=0)):
        yield "--host-memory 0"
    if shape.tower and fits(replace(shape, tower=None)):
        yield "--text-only"
    if shape.draft and fits(replace(shape, draft=None)):
        yield "no --draft-model"
    yield from first("--kv-dtype fp8") + first("--quant int8") or first("--quant int8 --kv-dtype fp8")
    yield from (f"{flag} {value}" for flag, field, least in _REDUCIBLE if (value := largest(field, least)))
    yield from first("--quant nvfp4", "--quant nvfp4 --kv-dtype fp8")
    yield from first(*(flags for flags in builds if flags.startswith("--tp")))
    sizes = range(1, _MAX_MIB)
    enough = bisect_left(sizes, True, key=lambda size: fits(options=replace(options, memory=size * MIB)))
    if enough < len(sizes):
        yield f"--memory {sizes[enough]}MiB"
    elif options.train_memory is not None:
        yield "more --train-memory"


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
