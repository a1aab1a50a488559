"""A mixture of experts. No token is dropped, and no shape depends on how they are routed."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from ltserve.kernels import ops
from ltserve.kernels.activations import Activation
from ltserve.layers.dense import Linear
from ltserve.layers.weight import Weight, data, projection_of
from ltserve.package.manifest import Projection, WeightPart
from ltserve.parallel import partition
from ltserve.quant.formats import FORMATS
from ltserve.spec.errors import LtserveError


class ExpertBackend(Protocol):
    """The part of `Batch` that `Experts` uses."""

    def expert_matmul(self, layer: "ExpertLinear", x: Tensor, chosen: Tensor) -> Tensor: ...
    def run_experts(self, layer: "Experts", x: Tensor, chosen: Tensor) -> Tensor: ...
    def aux_loss_weight(self, router: Linear) -> float: ...


class Router(Linear):
    """Scores the experts for each token. We keep it in 16 bits: it is small, and errors change which experts run."""

    quantizable = adapted_by_default = False
    is_parameter = True  # in transformers, as opposed to an `nn.Linear`

    def lora_targets(self) -> dict[Projection, Sequence[WeightPart]]:
        ((projection, parts),) = super().lora_targets().items()
        return {replace(projection, name=projection.name + ".weight" * self.is_parameter, kind="router"): parts}


class ExpertLinear(nn.Module):
    """A grouped matmul, in which every expert has the fused projections `parts`, with `part_outputs` outputs apiece."""

    def __init__(
        self,
        name: str,
        parts: Sequence[str],
        experts: int,
        top_k: int,
        inputs: int,
        part_outputs: int,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.top_k = inputs, len(parts) * part_outputs, top_k
        self.local = range(experts)  # this rank's experts
        sizes = {f"{name}.{e}.{part}": part_outputs for e in self.local for part in parts}
        self.weight, self.bias = Weight.matrix(sizes, inputs, experts), Weight.vector(sizes, "bias") if bias else None
        self.name, self.split, self._padding = name, False, (0, 0)
        self.interleaved = False  # whether the parts' rows alternate in transformers, and so in an adapter
        self.projections = range(0)
        self.batch: ExpertBackend | None = None
        self.macs = top_k * inputs * self.outputs
        self.sparsity = experts // top_k  # the number of tokens at which each expert gets about one

    @property
    def stack(self) -> ops.ExpertStack:
        return ops.ExpertStack(self.weight.data, self.weight.spec.format, self.outputs, self.inputs, self.local)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        if any(self._padding):
            x = functional.pad(x.unflatten(1, (self.top_k, -1)), self._padding).flatten(1)
        out = self.matmul(x, chosen) if self.batch is None else self.batch.expert_matmul(self, x, chosen)
        if not self.bias:
            return out
        indices = chosen.flatten() - self.local.start
        clamped = indices.clamp(0, len(self.local) - 1)  # another rank's expert gives zeros here
        biases = self.bias.data.view(-1, self.outputs).index_select(0, clamped) * (indices == clamped)[:, None]
        return out + biases.view_as(out)

    def matmul(self, x: Tensor, chosen: Tensor, adapters: ops.Adapters | None = None) -> Tensor:
        return ops.expert_linear(x, chosen, self.stack, adapters if self.projections else None, self.projections.start)

    def lora_targets(self) -> dict[Projection, Sequence[WeightPart]]:
        parts = self.weight.spec.parts
        one = projection_of(
            self.name, parts[: len(parts) // len(self.local)], 0, self.split, interleaved=self.interleaved
        )
        stack = replace(one, kind="experts", experts=len(self.local), first_expert=self.local.start, uses=self.top_k)
        return {stack: parts}

    def keep_experts(self, local: range, tp_size: int) -> None:
        each, first = len(self.weight.spec.parts) // len(self.local), local.start - self.local.start
        for weight in filter(None, (self.weight, self.bias)):
            parts = weight.spec.parts[first * each : (first + len(local)) * each]
            weight.spec = replace(weight.spec, parts=parts, stacked=len(local) if weight is self.weight else 1)
        self.local, self.split, self.macs = local, True, self.macs // tp_size

    def keep_outputs(self, span: range, tp_size: int) -> None:
        parts = len(self.weight.spec.parts)
        for weight in filter(None, (self.weight, self.bias)):
            weight.keep("rows", [span] * parts)
        self.outputs, self.split, self.macs = parts // len(self.local) * len(span), True, self.macs // tp_size

    def keep_inputs(self, span: range, tp_size: int) -> None:
        """Keeps a span of each expert's inputs. As in `Linear`, they may be padded, and one rank adds the bias."""
        columns = FORMATS[self.weight.spec.format].shard_columns(span, self.inputs)
        self._padding = span.start - columns.start, columns.stop - span.stop
        self.weight.keep("columns", [columns] * len(self.local))
        self.inputs, self.split, self.macs = len(columns), True, self.macs // tp_size
        if span.start:
            self.bias = None


class SigmoidRouting(NamedTuple):
    """DeepSeek V3's routing. The router's `e_score_correction_bias` takes part in choosing, but not in weighting."""

    groups: int = 1
    top_groups: int = 1  # a token's experts come from this many of the groups
    scale: float = 1.0  # multiplies the weights


class Experts(nn.Module):
    """MLPs `{name}.experts.N`, of which the router `{name}.{router}` picks `top_k` for each token.

    Their weights are a softmax over the chosen ones if `normalize`, or else over all. Every token also runs `shared`.
    `activation` has the arguments of `ops.gated_act`; if it has no gate, there are two `projections`. With `bias`, the
    experts and the router have biases. `router_width` is for a caller that routes by another input than it mixes.
    """

    def __init__(
        self,
        name: str,
        width: int,
        inner: int,
        *,
        experts: int,
        top_k: int,
        normalize: bool = True,
        router: str = "gate",
        projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        shared: nn.Module | None = None,
        activation: tuple[Activation, *tuple[float, ...]] = ("swiglu",),
        bias: bool = False,
        sigmoid: SigmoidRouting | None = None,
        router_width: int | None = None,
    ) -> None:
        super().__init__()
        groups, top_groups, _ = self._sigmoid = sigmoid or SigmoidRouting()
        if top_groups > groups or (groups > 1 and (experts % groups or experts < 2 * groups)):
            raise LtserveError(f"{name} cannot choose {top_groups} of {groups} equal groups of its {experts} experts")
        if not 0 < top_k <= (choices := experts // groups * top_groups):
            raise LtserveError(f"{name} chooses from {choices} experts, so top_k must be 1 to {choices}, not {top_k}")
        self.count, self.inner, self.top_k, self.normalize = experts, inner, top_k, normalize
        self.router = Router(router_width or width, {f"{name}.{router}": experts}, bias=bias)
        self.score_bias = Weight.vector({f"{name}.{router}": experts}, "e_score_correction_bias") if sigmoid else None
        self.gate_up = ExpertLinear(f"{name}.experts", projections[:-1], experts, top_k, width, inner, bias)
        self.down = ExpertLinear(f"{name}.experts", projections[-1:], experts, top_k, inner, width, bias)
        self.shared, self._activation, self._halves = shared, activation, len(projections) - 1
        self.set_peft_name(name, router)
        self.reachable = range(experts)  # the experts whose outputs this tensor-parallel rank adds up
        self.number = self._tag = 0  # the model sets `number`, this layer's index among its expert layers

    def set_peft_name(self, name: str, router: str) -> None:
        """Sets the names that adapters use, which differ from the checkpoint's where transformers renames them."""
        self.router.set_peft_name(f"{name}.{router}")
        self.gate_up.name = f"{name}.experts.{'gate_up_proj' if self._halves == 2 else 'up_proj'}"
        self.down.name = f"{name}.experts.down_proj"

    def forward(self, x: Tensor) -> Tensor:
        out = self.mix(x, *self.route(x))
        return out + self.shared(x) if self.shared else out

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weights and the indices of each token's experts."""
        aux_loss_weight = self.gate_up.batch.aux_loss_weight(self.router) if self.gate_up.batch else 0
        routing = ops.Routing(self.top_k, self.normalize, data(self.score_bias), *self._sigmoid)
        return ops.route(self.router(x), routing, self.number, aux_loss_weight)

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Returns the weighted sum of each token's chosen experts."""
        if self._tag:
            x, weights = ops.copy_to_tp_group(x), ops.copy_to_tp_group(weights)
        batch = self.gate_up.batch
        out = ops.combine(batch.run_experts(self, x, chosen) if batch else self.run(x, chosen), weights)
        return ops.all_reduce(out, self._tag) if self._tag else out

    def run(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Returns the outputs of each token's chosen experts, side by side."""
        inner = ops.gated_act(self.gate_up(x, chosen).view(-1, self.gate_up.outputs), *self._activation)
        out: Tensor = self.down(inner.view(-1, chosen.shape[1] * self.gate_up.outputs // self._halves), chosen)
        return out

    def keep_shard(self, tp_rank: int, tp_size: int, tag: int) -> None:
        inner, self._tag = partition.aligned_shard_range(self.inner, tp_rank, tp_size), tag
        self.gate_up.keep_outputs(inner, tp_size)
        self.down.keep_inputs(inner, tp_size)

    def keep_experts(self, tp_rank: int, tp_size: int, tag: int) -> None:
        """Keeps whole experts (expert parallelism). The others give zeros here, so the usual all-reduce suffices."""
        self._tag, self.reachable = tag, partition.shard_range(self.count, tp_rank, tp_size)
        for layer in self.gate_up, self.down:
            layer.keep_experts(self.reachable, tp_size)

    def spread_experts(self, rank: int, size: int) -> None:
        """Keeps a share of the reachable experts. A training batch takes tokens to the ranks that have the others."""
        for layer in self.gate_up, self.down:
            layer.keep_experts(partition.shard_of(self.reachable, rank, size), 1)
