"""A rank's matrices under FSDP2. Each block is one FSDP unit, and the embeddings and the head are another.

That outer unit stays gathered for a whole command: the head runs once for each slice of labels, and ranks have
different numbers of slices. Experts that `--ep` spreads over the ranks are units of their own, which stay gathered too.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, fsdp
from torch.distributed.device_mesh import DeviceMesh

from ltserve.kernels import device
from ltserve.layers import Batch, Embedding, Linear
from ltserve.layers.weight import Weight, weights_of
from ltserve.models.language_model import LanguageModel, expert_layers
from ltserve.parallel.training_mesh import TrainingMesh
from ltserve.spec.layout import Wire
from ltserve.training.dense import gradient_of
from ltserve.training.distributed.fsdp_wire import AllGather, ReduceScatter
from ltserve.training.passes import backward


class FsdpModel:
    def __init__(
        self, model: LanguageModel, training_mesh: TrainingMesh, load: Callable[[list[Weight]], None], *, trains: bool
    ) -> None:
        """`load` gives matrices their parameters. It is called for a unit at a time, so the whole need never fit."""
        self._mesh, self._shard, self._trains = training_mesh, training_mesh.parallelism.shard, trains
        self._sums_each_pass = self._shard in ("gradients", "weights")
        # FSDP rounds the float32 weights to the model's own 16-bit format as it gathers them.
        dtype = torch.float16 if any(weight.spec.format == "f16" for weight in matrices_of(model)) else torch.bfloat16
        self._policy = fsdp.MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._prefetched: dict[int, Any] = {}
        uses, spread = Counter(weight.spec for weight in matrices_of(model)), spread_experts(model, training_mesh)
        apart = {layer.weight for layer in model.modules() if isinstance(layer, Embedding)} | set(spread)
        if trains and training_mesh.parallelism.wire == "fp8":
            # Routers need their 16 bits. Tensor-parallel copies of a matrix would be scaled with different neighbours.
            linears = [layer for layer in model.modules() if isinstance(layer, Linear)]
            is_split = any(layer.split for layer in linears)
            apart |= {layer.weight for layer in linears if not layer.quantizable or (is_split and not layer.split)}
        inner = {weight for weight in matrices_of(model.blocks) if uses[weight.spec] == 1 and weight not in apart}
        narrow = training_mesh.parallelism.wire if trains else None  # frozen weights travel packed, as they are stored
        self._blocks: list[Any] = []
        for i, block in enumerate(model.blocks):
            others = set(block.parameters())
            load([weight for weight in matrices_of(block) if weight in inner])
            unit = _FsdpUnit(block, partial(self._prefetch, i) if self._shard == "weights" else None)
            options = {"reshard_after_forward": self._shard == "weights", "ignored_params": others}
            self._blocks.append(self._sharded(unit, training_mesh.dp_cp_group, narrow, **options))

        def kept_whole(weights: list[Weight], copies: ProcessGroup, wire: Wire | None) -> Any:
            load(weights)
            return self._sharded(_FsdpUnit(nn.ModuleList(weights)), copies, wire, reshard_after_forward=False)

        outer = [weight for weight in matrices_of(model) if weight not in inner and weight not in spread]
        self._outer = kept_whole(outer, training_mesh.dp_cp_group, None)  # logits suffer most from rounded weights
        experts = (weight for weight in spread if trains and weight.spec.layout == "packed")
        self._experts = [kept_whole([weight], training_mesh.expert_copies, narrow) for weight in experts]
        model.blocks = nn.ModuleList(self._blocks)

    @contextmanager
    def passing(self, *, learns: bool) -> Iterator[None]:
        """Wraps the passes of one command. Every rank must run the same number of them."""
        for unit in self._outer, *self._experts:
            unit.unshard()
        yield
        for i, gathering in self._prefetched.items():  # one that no pass reached would go stale
            gathering.wait()
            self._blocks[i].reshard()
        self._prefetched.clear()
        if learns and self._trains and self._sums_each_pass:
            self._sum(self._outer)
        if self._shard == "weights":
            self._outer.reshard()

    def reduce_gradients(self) -> None:
        """Moves whatever gradients are still local into the shards, summed over the ranks that share the weights."""
        for unit in *(() if self._sums_each_pass else (*self._blocks, self._outer)), *self._experts:
            self._sum(unit)
            unit.reshard()

    def reshard(self) -> None:
        """Drops the gathered weights, which are stale once the shards have changed."""
        for unit in *self._blocks, self._outer, *self._experts:
            unit.reshard()

    def _sharded(self, module: nn.Module, copies: ProcessGroup, gathered: Wire | None, **options: Any) -> Any:
        mesh = DeviceMesh.from_group(copies if self._shard else self._mesh.alone, device.current().torch_device.type)
        unit: Any = fsdp.fully_shard(module, mesh=mesh, mp_policy=self._policy, **options)
        unit.set_gradient_divide_factor(1.0)  # each label's loss is weighted already
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_custom_all_gather(AllGather(gathered if mesh.size() > 1 else None))
        unit.set_custom_reduce_scatter(ReduceScatter(self._mesh.parallelism.wire))
        self._settle(unit)
        return unit

    def _prefetch(self, block: int, step: int) -> None:
        """Starts to gather the block that runs after this one. `step` is 1 in a forward pass, and -1 in a backward."""
        if 0 <= block + step < len(self._blocks):
            self._prefetched[block + step] = self._blocks[block + step].unshard(async_op=True)

    def _sum(self, unit: Any) -> None:
        """Reduces a unit's gradient. FSDP does that only at the end of a backward pass, so this runs an empty one."""
        unit.unshard()
        for parameter in unit.parameters():
            gradient_of(parameter)  # a rank without labels has none yet
        unit.set_requires_gradient_sync(True)
        out = unit(torch.zeros((), requires_grad=True, device=device.current().torch_device))
        backward((out,), (torch.zeros_like(out),))
        self._settle(unit)

    def _settle(self, unit: Any) -> None:
        unit.set_requires_gradient_sync(self._sums_each_pass)
        unit.set_reshard_after_backward(self._shard == "weights")


class _FsdpUnit(nn.Module):
    def __init__(self, inner: nn.Module, prefetch: Callable[[int], None] | None = None) -> None:
        super().__init__()
        self.inner, self._prefetch = inner, prefetch
        self._seen: WeakSet[Batch] = WeakSet()

    def forward(self, x: Tensor, *others: Any) -> Any:
        if not others:
            return x.clone()
        if (prefetch := self._prefetch) and (batch := others[-1]) not in self._seen:  # or else it is being recomputed
            self._seen.add(batch)
            prefetch(1)
        state = self.inner(x, *others)
        if prefetch and state[0].requires_grad:
            state[0].register_hook(lambda _: prefetch(-1))
        return state


def matrices_of(layer: nn.Module) -> list[Weight]:
    return [weight for weight in weights_of(layer) if weight.spec.layout == "packed"]


def spread_experts(model: LanguageModel, training_mesh: TrainingMesh) -> list[Weight]:
    """The weights of which data-parallel ranks hold different ones."""
    layers = (layer for mixture in expert_layers(model) for layer in (mixture.gate_up, mixture.down))
    return [weight for layer in layers for weight in weights_of(layer)] if training_mesh.ep_group else []
