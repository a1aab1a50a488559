"""Loads a rank's part of a model straight from its checkpoint or package, with no compile."""

import contextlib
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor, nn

from ltserve.compile import outline, tensors
from ltserve.host import accelerators
from ltserve.host.files import digest
from ltserve.kernels import build, device, library
from ltserve.layers.weight import Weight, weights_of
from ltserve.models import program, saving, sharding
from ltserve.models.checkpoint import store_of
from ltserve.models.language_model import Encoder
from ltserve.package import sources
from ltserve.package.manifest import KERNELS, OWN, WeightPart, WeightSpec
from ltserve.package.reader import Package
from ltserve.parallel.training_mesh import TrainingMesh
from ltserve.quant.formats import CODES
from ltserve.spec.errors import LtserveError, format_names
from ltserve.spec.options import BuildSpec
from ltserve.training import context
from ltserve.training.base import LoadedModel
from ltserve.training.distributed.fsdp import FsdpModel, matrices_of, spread_experts
from ltserve.training.distributed.shards import holders_of
from ltserve.worker.graphs import load_kernels
from ltserve.worker.weights import prepare


class RankLoader:
    def __init__(self, spec: BuildSpec, threads: int, *, full: bool) -> None:
        loaded = program.load(spec)
        if not isinstance(loaded, program.Program) or isinstance(loaded.model, Encoder):
            raise LtserveError(f"fine-tuning needs a language model, and {spec.model} is not one")
        self._whole, self._full = loaded.model.eval().requires_grad_(False), full
        self.store = store_of(self._whole.checkpoint)
        self.origin = self.store.origin  # before any weight is read, to tell later whether they have changed
        target = accelerators.choose(spec.device, spec.cuda_arch)[0]
        self.shape = outline.describe(self._whole, spec, self.store.formats(), target, read_weights=True)
        tensors.check_names(self.store, (weight.spec for weight in weights_of(self._whole)))
        for name in (name for name in self.store.names() if name.startswith(OWN)):
            with contextlib.suppress(AttributeError):  # a constant within `forward`
                attrgetter(name.removeprefix(OWN))(self._whole).data = self.store.tensor(name)
        # A user's own code may need every token, so it keeps the all-reduce.
        self._splits_tokens = self.shape.layout.tp > 1 and not loaded.source and sharding.can_split_tokens(self._whole)
        self.holders: dict[WeightPart, list[int]] = {}
        self.hidden = {part.name for parts in self._whole.lora_targets.values() for part in parts}
        if full:
            self._check_for_full()
        if sources.kind_of(spec) == "package":
            package = Package.open(Path(spec.model))
            variant, code = load_kernels(package, threads), [package.read(KERNELS)]
        else:
            variant, code = library.load(build.library(), threads), build.sources()
        self.variant, self.kernels_digest = target.arch or variant, digest(*code)

    def load(self, training_mesh: TrainingMesh) -> tuple[LoadedModel, FsdpModel | None]:
        shape, projections, fsdp, ep_group = self.shape, self._whole.peft_projections, None, training_mesh.ep_group
        spread = (ep_group.rank(), ep_group.size()) if ep_group else (0, 1)
        model = sharding.shard_for_rank(self._whole, shape.layout, training_mesh.mesh.rank, spread)
        context.check(model, training_mesh.parallelism)
        sharded = self._full or training_mesh.parallelism.shard == "weights"
        frozen_experts = () if self._full else spread_experts(model, training_mesh)
        by_fsdp = set(matrices_of(model) if sharded else ()) - set(frozen_experts)
        self._fill([weight for weight in weights_of(model) if weight not in by_fsdp])
        if sharded:
            fsdp = FsdpModel(model, training_mesh, self._fill_parameters, trains=self._full)
        self.store.check_unchanged()
        sizes = shape.vocab_size, shape.hidden_size, 2 * shape.hidden_size + sum(model.extra_widths)
        return LoadedModel(model, projections, *sizes, training_mesh.mesh, training_mesh, self._splits_tokens), fsdp

    def _check_for_full(self) -> None:
        if self.store.formats():
            raise LtserveError(f"--full needs 16-bit weights, and {self.store.name} has {self.shape.quant}")
        if extra := [name for name, _ in self._whole.named_parameters()]:
            raise LtserveError(
                f"--full trains a checkpoint's tensors, and the model also makes its own: {format_names(extra)}"
            )
        layout = self.shape.layout
        self.holders = holders_of([sharding.shard_for_rank(self._whole, layout, rank) for rank in range(layout.size)])
        # A checkpoint that cannot be written back is refused now, and not at the end of the job.
        saving.CheckpointWriter(self._whole.checkpoint, {part.name for part in self.holders})

    def _fill(self, weights: list[Weight]) -> None:
        made = {spec: self._prepared(spec) for spec in dict.fromkeys(weight.spec for weight in weights)}
        for weight in weights:
            weight.data = made[weight.spec].requires_grad_(self._full)

    def _fill_parameters(self, weights: list[Weight]) -> None:
        made: dict[WeightSpec, nn.Module | nn.Parameter] = {}
        for weight in weights:
            if (spec := weight.spec) not in made:
                made[spec] = (
                    nn.ParameterList(self._master(spec, part) for part in spec.parts)
                    if self._full
                    else nn.Parameter(self._prepared(spec), requires_grad=False)
                )
            setattr(weight, "parts" if self._full else "data", made[spec])

    def _prepared(self, spec: WeightSpec) -> Tensor:
        return prepare(spec, (tensors.read(self.store, spec, part) for part in spec.parts))

    def _master(self, spec: WeightSpec, part: WeightPart) -> Tensor:
        """The float32 master weights of a part, unrounded if the checkpoint has more than 16 bits."""
        whole = tensors.read(self.store, WeightSpec("float", spec.parts), part)[CODES]
        shard = whole[slice(*part.rows or (None,)), slice(*part.columns or (None,))]
        return torch.empty(shard.shape, device=device.current().torch_device).copy_(shard)
