"""Builds a tensor model: traces it with a dynamic batch size, compiles it, and checks it against eager mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ltserve import __version__
from ltserve.compile import archive, lower, tracing
from ltserve.compile.progress import stage
from ltserve.host.files import atomic_write, cache_folder, digest, scratch_folder
from ltserve.kernels import aoti
from ltserve.models.program import wrapping_errors
from ltserve.models.tensor_model import TensorModel, datatype_of
from ltserve.package import graph_inputs, platforms, tensor_package
from ltserve.package.pt2 import Pt2
from ltserve.package.tensor_package import EXAMPLE, EXPORTED, TENSORS, TensorManifest, TensorPackage
from ltserve.spec.call import DynamicDim, Signature, TensorPort
from ltserve.spec.errors import LtserveError
from ltserve.worker.tensor_graph import TensorGraph

MAX_BATCH = 4096
_TRACED_BATCH = 8  # Inductor picks its loops and weight layouts for this size, and a batch of 1 would be taken as fixed
_LARGE_BATCH = 19  # more than one SIMD vector of rows, and not a multiple of it
_SAME_VALUES = tuple(f"aten.{op}." for op in ("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "to"))
# Relative to an output's largest value. Fusion changes the order of sums, and where 16-bit values are rounded.
TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2


@dataclass(frozen=True)
class ExportedModel:
    program: ExportedProgram
    signature: Signature
    examples: tuple[Tensor, ...]
    eager: Callable[..., Any]
    members: dict[str, bytes]  # the archive members that `restore` rebuilds all this from


class _Named(nn.Module):
    """Returns plain tensors in the order of their names, so that no loader needs the classes of the user's library."""

    def __init__(self, model: TensorModel) -> None:
        super().__init__()
        self.module, self._names = model.module, model.outputs

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        result = self.module(*inputs)
        if isinstance(result, Mapping):
            if missing := [name for name in self._names if name not in result]:
                raise LtserveError(f"the module returns {list(result)}, and `outputs` names {missing}")
            result = [result[name] for name in self._names]
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(results) != len(self._names) or not all(isinstance(each, Tensor) for each in results):
            kinds = [type(each).__name__ for each in results]
            raise LtserveError(f"the module returns {kinds}, and `outputs` names the tensors {self._names}")
        return results[0] if len(results) == 1 else results


def trace(model: TensorModel) -> ExportedModel:
    if any(map(nn.parameter.is_lazy, (*model.module.parameters(), *model.module.buffers()))):
        raise LtserveError("the module has lazy parameters with no values yet; run it once in build()")
    torch.backends.mha.set_fastpath_enabled(False)  # only eager mode takes it, and it zeroes padded positions
    module = _Named(model).eval().requires_grad_(False)
    examples = _rows([example.detach() for example in model.inputs.values()], _TRACED_BATCH)
    # Traced from 2, since operators choose their memory format by whether a size is 1. The check runs a batch of 1.
    batch = Dim("batch", min=2, max=MAX_BATCH)
    with torch.no_grad():
        program = tracing.export(module, _rows(examples), (({0: batch},) * len(examples),))
    with wrapping_errors("saving the exported graph"):
        graph = aoti.graph_json(program)
    signature = _signature(model, program)
    tensors = {**program.state_dict, **program.constants} | {f"{EXAMPLE}{i}": x for i, x in enumerate(examples)}
    if odd := [name for name, tensor in tensors.items() if not isinstance(tensor, Tensor)]:
        raise LtserveError(f"the module holds {odd[0]}, which is not a tensor and could only be stored as a pickle")
    # Copied, since safetensors refuses tensors that share memory.
    contiguous = torch.contiguous_format
    stored = {name: torch.as_tensor(x).detach().clone(memory_format=contiguous) for name, x in tensors.items()}
    members = {EXPORTED: graph, TENSORS: safetensors.torch.save(stored)}
    return ExportedModel(program, signature, examples, module, members)


def restore(package: TensorPackage) -> ExportedModel:
    members, signature = {name: package.read(name) for name in (EXPORTED, TENSORS)}, package.manifest.signature
    tensors = safetensors.torch.load(members[TENSORS])
    examples = tuple(tensors.pop(f"{EXAMPLE}{i}") for i in range(len(signature.inputs)))
    with wrapping_errors(f"reading the graph in {package.name}"):
        program = aoti.from_graph_json(members[EXPORTED], tensors, _rows(examples))
    return ExportedModel(program, signature, examples, program.module(check_guards=False), members)


def identity(source: ExportedModel) -> str:
    """Hashes the graph and its tensors, but not the examples: they are often random, and do not affect the graph."""
    program = source.program
    tensors = {**program.state_dict, **program.constants}
    values = (torch.as_tensor(x).detach().contiguous().reshape(-1).view(torch.uint8) for x in tensors.values())
    code = (module.code for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    shapes = [(name, x.dtype, x.shape) for name, x in tensors.items() if isinstance(x, Tensor)]
    return digest(repr((source.signature, shapes)), *code, *(digest(value.numpy().tobytes()) for value in values))


def write(source: ExportedModel, output: Path, cxx: str) -> None:
    cpu = lower.cpu()
    with stage("Compiling the graph"), scratch_folder(cache_folder("graphs")) as scratch:
        with wrapping_errors("compiling the graph"):
            files = aoti.compile_whole(source.program, scratch, cxx=cxx, march=cpu.march)
        native = {tensor_package.GRAPH_FOLDER + file.name: file.read_bytes() for file in files}
    signature = _as_compiled(source.signature, next(data for name, data in native.items() if name.endswith(".cpp")))
    with atomic_write(output) as file:
        with archive.writing(file) as out:
            for member, data in (native | source.members).items():
                out.add(member, data)
            needs = platforms.describe(cpu.features, native.values())
            manifest = TensorManifest(tensor_package.TENSOR_FORMAT, __version__, signature, needs, out.checksums)
            out.add_manifest(tensor_package.TENSOR_MANIFEST, manifest)
        failures = wrapping_errors("running the model on its examples", (RuntimeError, IndexError))
        with stage("Checking compiled against eager"), failures:
            _verify(TensorGraph(TensorPackage(Pt2.open(Path(file.name)))), source)


def _signature(model: TensorModel, program: ExportedProgram) -> Signature:
    nodes = {node.name: node for node in program.graph.nodes}
    batch = str(nodes[str(program.graph_signature.user_inputs[0])].meta["val"].shape[0])
    functional = program.run_decompositions({}).graph_signature
    if changed := [*functional.buffers_to_mutate.values(), *functional.parameters_to_mutate.values()]:
        raise LtserveError(f"the module changes {changed[0]} as it runs, so one request would affect the next")
    outputs = []
    for name, node in zip(model.outputs, program.graph_signature.user_outputs, strict=True):
        value = nodes[str(node)].meta["val"]
        if not value.ndim or str(value.shape[0]) != batch or not all(isinstance(n, int) for n in value.shape[1:]):
            shape = ", ".join(str(size).replace(batch, "batch") for size in value.shape)
            raise LtserveError(f"the output {name!r} has the shape [{shape}]; it needs the batch, then fixed sizes")
        outputs.append(TensorPort(name, datatype_of(name, value), (-1, *value.shape[1:])))
    inputs = [
        TensorPort(
            name,
            datatype_of(name, x),
            (-1, *x.shape[1:]),
            table_rows=None if x.is_floating_point() else _table_rows(nodes[str(node)]),
        )
        for (name, x), node in zip(model.inputs.items(), program.graph_signature.user_inputs, strict=True)
    ]
    return Signature(inputs, outputs, [DynamicDim([(i, 0) for i in range(len(inputs))], 1, MAX_BATCH)], batched=True)


def _table_rows(node: torch.fx.Node) -> int | None:
    """Returns the row count of the smallest embedding table that takes all of `node` as its indices."""
    aten, sizes = torch.ops.aten, []
    for user in node.users:
        if user.target is aten.embedding.default and user.args[1] is node:
            sizes.append(user.all_input_nodes[0].meta["val"].shape[0])
        elif str(user.target).startswith(_SAME_VALUES) and user.meta["val"].dtype in (torch.int32, torch.int64):
            sizes.append(_table_rows(user))
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _as_compiled(signature: Signature, cpp: bytes) -> Signature:
    """Adds the strides and batch limits that Inductor assumed beyond the trace, which only its C++ records."""
    ports, (batch,) = graph_inputs.read(cpp.decode())
    if batch.least > 1:
        raise LtserveError(f"Inductor compiled the model for batches of at least {batch.least}; requests may have 1")
    inputs = [replace(ours, strides=port.strides) for ours, port in zip(signature.inputs, ports, strict=True)]
    return replace(signature, inputs=inputs, free=[batch])


def _rows(examples: Sequence[Tensor], count: int | None = None) -> tuple[Tensor, ...]:
    """Copies the examples, since a module may write to its inputs. Rows are repeated to make up `count`."""
    return tuple(x[torch.arange(count or len(x)) % len(x)].contiguous() for x in examples)


@torch.no_grad()
def _verify(graph: TensorGraph, source: ExportedModel) -> None:
    def eager(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        result = source.eager(*_rows(inputs))
        return (result,) if isinstance(result, Tensor) else result

    program = source.program
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    tolerance = HALF_TOLERANCE if dtypes & {torch.float16, torch.bfloat16} else TOLERANCE

    def compare(ours: Sequence[Tensor], theirs: Sequence[Tensor], reason: str) -> None:
        for port, x, y in zip(source.signature.outputs, ours, theirs, strict=True):
            x, y, allowed = x.double(), y.double(), tolerance if y.is_floating_point() else 0
            allowed *= float(y.nan_to_num(0, 0, 0).abs().max())
            if x.shape != y.shape:
                raise LtserveError(f"{reason}: {port.name!r} differs in shape")
            if not torch.allclose(x, y, rtol=0, atol=allowed, equal_nan=True):
                gap = (x - y).abs().max()
                raise LtserveError(f"{reason}: {port.name!r} differs by {gap:.3g}, where {allowed:.3g} is allowed")

    varied = _varied(source.examples)
    for inputs in _rows(varied, 1), varied, _rows(source.examples, min(_LARGE_BATCH, graph.signature().free[0].most)):
        reason = f"the compiled model does not match the eager one on a batch of {len(inputs[0])}"
        compare(graph.run(_rows(inputs)), eager(inputs), reason)
    together = eager(varied)
    for row in range(len(varied[0])):
        alone, reason = eager([x[row : row + 1] for x in varied]), "a row's result depends on the others in its batch"
        compare([y[row : row + 1] for y in together], alone, reason)


def _varied(examples: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Makes three rows, with noise added to floats. Integers may be indices, so they are only reordered."""
    random, rows = torch.Generator().manual_seed(0), _rows(examples, 3)
    for x in rows:
        if x.is_floating_point():
            x[1:] += torch.rand(x[1:].shape, generator=random).to(x.dtype)
        else:
            x[1] = x[1].reshape(-1).roll(1).view_as(x[1])
    return rows
