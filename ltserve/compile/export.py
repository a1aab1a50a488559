"""Traces a model into graphs. Weights are placeholders here, so a graph holds only their shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ltserve.compile import tracing
from ltserve.host.files import digest
from ltserve.kernels import device, ops
from ltserve.layers.images import LAYOUT_COLUMNS
from ltserve.layers.weight import weights_of
from ltserve.models import sharding
from ltserve.models.language_model import Encoder, LanguageModel
from ltserve.package.manifest import OWN, Role, WeightPart, WeightSpec
from ltserve.spec.errors import LtserveError
from ltserve.spec.target import FEW_TOKENS
from ltserve.worker.pages import view_pages
from ltserve.worker.weights import packed_bytes


@dataclass(frozen=True)
class Traced:
    program: ExportedProgram
    constants: dict[str, WeightSpec]  # by their name in the graph

    def digest(self, own: Mapping[str, Tensor]) -> str:
        """Hashes everything that the graph's compiled code depends on, which excludes the checkpoint's values."""
        modules = self.program.graph_module.modules()  # `no_grad` and `cond` make graphs within the graph
        graphs = (module.graph for module in modules if isinstance(module, torch.fx.GraphModule))
        nodes = [(node.format_node(), str(node.meta.get("val"))) for inner in graphs for node in inner.nodes]
        tensors = (own[spec.parts[0].name] for spec in self.constants.values() if spec.layout == "plain")
        values = (tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)
        return digest(repr((nodes, list(self.constants), self.program.range_constraints)), *values)


@dataclass(frozen=True)
class Export:
    graphs: dict[Role, Traced]
    own: dict[str, Tensor]  # parameters, buffers and constants that the model's code made
    input_width: int  # the width of the activations from the previous pipeline stage, or 0 for token ids
    width: int
    vocab_size: int

    @property
    def weights(self) -> list[WeightSpec]:
        """The weights in order of first use, which becomes their order in memory."""
        return list(dict.fromkeys(spec for graph in self.graphs.values() for spec in graph.constants.values()))

    def digest(self, graph: Traced) -> str:
        return graph.digest(self.own)


def placeholders(model: nn.Module) -> dict[int, WeightSpec]:
    """Gives each weight an empty tensor, and returns the specs by those tensors' ids."""
    declared, empty = weights_of(model), partial(torch.empty, device=device.current().torch_device)
    for weight in declared:
        spec = weight.spec  # on a CPU the memory is never touched, so the model need not fit
        is_matrix, shape = spec.layout == "packed", (spec.rows, *spec.parts[0].shape[1:])
        weight.data = empty(packed_bytes(spec), dtype=torch.uint8) if is_matrix else empty(shape)
    return {id(weight.data): weight.spec for weight in declared}


def used_constants(program: ExportedProgram) -> dict[str, Tensor]:
    """Returns the tensors that a graph reads, by their names in it, in order of first use."""
    signature = program.graph_signature
    targets = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    targets |= signature.inputs_to_lifted_tensor_constants
    tensors: dict[str, Any] = {**program.state_dict, **program.constants}
    sources = (source.name for node in program.graph.nodes for source in node.all_input_nodes)
    return {targets[name]: tensors[targets[name]] for name in sources if name in targets}


def export(model: LanguageModel, input_width: int = 0, whole: Export | None = None) -> Export:
    """Traces `model`. For a shard or a copy on a GPU, `whole` is the export of the model that it came from."""
    model.eval().requires_grad_(False)
    zeros, empty = (partial(make, device=device.current().torch_device) for make in (torch.zeros, torch.empty))
    specs, own = placeholders(model), dict[str, Tensor]()

    def trace(module: nn.Module, prefix: str, inputs: tuple[object, ...], shapes: tuple[object, ...]) -> Traced:
        program = tracing.export(module, inputs, shapes)
        for target, tensor in (used := used_constants(program)).items():
            if id(tensor) not in specs:
                name = f"{OWN}{prefix}{target}" if whole is None else _name_in(whole.own, sharding.origin(tensor))
                specs[id(tensor)] = WeightSpec("plain", (WeightPart(name, tuple(tensor.shape)),))
                own[name] = tensor.detach() if whole is None else whole.own[name]
        return Traced(program, {target: specs[id(tensor)] for target, tensor in used.items()})

    def stage(tokens: Dim) -> Traced:
        blocks = Dim("blocks", min=1)
        tables = {0: Dim("sequences", min=1, max=max_tokens(model) + 1), 1: Dim("width", min=1)}  # one is for padding
        ids, positions, rows, slots = (zeros(7, dtype=torch.int32) for _ in range(4))
        cache = model.cache_layout
        pages = [view_pages(empty(11, cache.stride, dtype=torch.uint8), state).detach() for state in cache.states]
        adapters = slots, zeros(13, 17), zeros(13, len(model.projections), ops.LORA_WORDS, dtype=torch.int32)
        count = Dim("slots", min=1)
        adapter_shapes = {0: tokens}, {0: count, 1: Dim("floats", min=1)}, {0: count}
        first = ids if model.first else zeros(7, input_width)
        given, given_shapes = [zeros(3, 5, dtype=torch.int32) for _ in model.windows], [tables] * len(model.windows)
        if model.tower:
            given += zeros(7, LAYOUT_COLUMNS, dtype=torch.int32), zeros(23, model.tower.embedding_width)
            given_shapes += {0: tokens}, {0: Dim("image_tokens", min=1)}
        if model.slot_blocks:
            given += zeros(19, model.slot_blocks, dtype=torch.int32), zeros(7, dtype=torch.int32)
            given_shapes += {0: Dim("state_slots", min=1)}, {0: tokens}
        inputs = (first, positions, rows, given, *adapters, *pages)
        shapes = *[{0: tokens}] * 3, given_shapes, *adapter_shapes, ({0: blocks},) * len(pages)
        return trace(model, "", inputs, shapes)

    def head(tokens: Dim) -> Traced:
        return trace(model.head, "head.", (zeros(7, width),), ({0: tokens},))

    any_tokens, few = Dim("tokens", min=1, max=max_tokens(model)), Dim("tokens", min=1, max=FEW_TOKENS)
    graphs: dict[Role, Traced] = {"stage": stage(any_tokens)}
    width = _output_width(graphs["stage"], "norm")
    if gpu := device.current().gpu:
        graphs["few_stage"] = stage(few)
    if model.last and model.kind != "embedding":
        graphs["head"] = head(any_tokens)
    if not model.last or isinstance(model, Encoder):
        return Export(graphs, own, input_width, width, model.vocab_size if isinstance(model, Encoder) else 0)
    if gpu and whole:
        logits, settings, rows = zeros(7, whole.vocab_size), zeros(7, 5, dtype=torch.float64), {0: any_tokens}
        graphs["few_head"] = head(few)
        graphs["sample"] = trace(_Call(device.ops().sample), "", (logits, settings), ((rows, rows),))
        graphs["log_softmax"] = trace(_Call(ops.log_softmax), "", (logits,), ((rows,),))
    return Export(graphs, own, input_width, width, _output_width(graphs["head"], "head"))


class _Call(nn.Module):
    def __init__(self, op: Callable[..., Tensor]) -> None:
        super().__init__()
        self._op = op

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._op(*inputs)


def _name_in(own: Mapping[str, Tensor], tensor: Tensor) -> str:
    """Finds `tensor` in `own`: by address for a parameter or a buffer, by value for a constant made in `forward`."""
    alike = {name: other for name, other in own.items() if (other.dtype, other.shape) == (tensor.dtype, tensor.shape)}
    same = [name for name, other in alike.items() if other.data_ptr() == tensor.data_ptr()]
    if not (found := same or [name for name, other in alike.items() if torch.equal(other, tensor.cpu())]):
        raise LtserveError("the model makes a different constant on each run; keep it in a parameter or a buffer")
    return found[0]


def max_tokens(model: LanguageModel) -> int:
    """Returns the token limit of a step. An encoder's is higher: no stream waits on it, and whole texts pack better."""
    step = device.current().target.step_tokens
    if isinstance(model, Encoder):
        return max(4 * step, model.context_length)
    return step + (model.tower.whole_tokens if model.tower else 0)  # a step may run over to finish an image


def _output_width(graph: Traced, layer: str) -> int:
    values = [node.meta["val"] for node in graph.program.graph.output_node().all_input_nodes]
    if len(values) != 1 or values[0].dtype != torch.float32 or values[0].ndim != 2:
        raise LtserveError(f"the model's {layer} must give one float32 tensor of shape [tokens, width], not {values}")
    return int(values[0].shape[1])
