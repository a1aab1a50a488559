"""A model's shape from its config. No weight is read, no graph traced and no kernel built."""

from pathlib import Path

import msgspec

from ltserve.compile import precision
from ltserve.host import accelerators
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.kernels.library import BLOCK_SIZE
from ltserve.layers import Embedding
from ltserve.layers.experts import Router
from ltserve.layers.weight import weights_of
from ltserve.models import program, sharding
from ltserve.models.checkpoint import FolderStore, TensorStore, store_of
from ltserve.models.language_model import Encoder, LanguageModel, linear_layers
from ltserve.package import sources
from ltserve.package.manifest import main_format
from ltserve.package.reader import Package
from ltserve.profiling.shape import ModelShape, RankShape
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec, OutlineJob
from ltserve.spec.target import Target
from ltserve.worker.weights import held_bytes


def run(job: OutlineJob) -> str:
    """Writes each one's shape, or why it has none."""
    Path(job.output).write_bytes(msgspec.msgpack.encode([_shape_or_fault(spec) for spec in job.specs]))
    return job.output


def _shape_or_fault(spec: BuildSpec) -> ModelShape | str:
    try:
        return shape_of(spec)
    except LtserveError as error:
        return str(error)


def shape_of(spec: BuildSpec) -> ModelShape:
    loaded = program.load(spec)
    if not isinstance(loaded, program.Program) or isinstance(model := loaded.model, Encoder):
        raise LtserveError(f"a plan needs a language model, and {spec.model} is not one; serve it, and profile its URL")
    return describe(model, spec, _given(model, store_of(model.checkpoint)), _target(spec), read_weights=False)


def describe(
    model: LanguageModel, spec: BuildSpec, given: dict[str, str], target: Target, *, read_weights: bool
) -> ModelShape:
    """The model's shape. Its matrices are given their formats too, as by `precision.assign`."""
    old = Package.open(Path(spec.model)).manifest.layout if sources.kind_of(spec) == "package" else None
    store, layout = store_of(model.checkpoint), spec.layout(old)
    matrices = [weight for weight in weights_of(model) if weight.spec.layout == "packed"]
    sharding.check(model, layout)
    kv_dtype = precision.assign(model, store, spec, given, target, read_weights=read_weights)
    table = next((layer for layer in model.embed.modules() if isinstance(layer, Embedding)), None)
    if not table:
        raise LtserveError(f"{spec.model} has no layers.Embedding to tell its sizes by; compile it, and profile that")
    with device.using(Device(target)):
        shares = [_share(sharding.part_of(model, layout, rank)) for rank in range(layout.size)]
    return ModelShape(
        store.name,
        main_format(weight.spec.format for weight in matrices),
        kv_dtype,
        layout,
        shares,
        model.projections,
        table.width,
        table.vocab_size,
        model.context_length,
        BLOCK_SIZE,
        target.step_tokens,
        target=target,
        windows=model.windows,
    )


def _target(spec: BuildSpec) -> Target:
    """A plan needs no GPU. Unless one is named or found, it is for one that runs every format."""
    if spec.device != "cpu" and (spec.cuda_arch or (spec.device == "cuda" and not accelerators.survey()[0])):
        return accelerators.named(spec.cuda_arch or "sm_90")
    return accelerators.choose(spec.device, spec.cuda_arch)[0]


def _given(model: LanguageModel, store: TensorStore) -> dict[str, str]:
    """Only its tensors tell which layers of a ready-made checkpoint are quantized. Tools do the blocks' projections."""
    if not isinstance(store, FolderStore):
        return store.formats()
    layers = (layer for layer in linear_layers(model.blocks) if not isinstance(layer, Router))
    names = (part.name for layer in layers for part in layer.weight.spec.parts)
    found = {name: store.recipe.schemes(name.removesuffix(".weight")) for name in names if store.recipe}
    return {name: schemes[0].format for name, schemes in found.items() if schemes}


def _share(part: LanguageModel) -> RankShape:
    declared = sum(map(held_bytes, {weight.spec for weight in weights_of(part)}))
    own = sum(tensor.nbytes for tensor in (*part.parameters(), *part.buffers()))
    cache = part.cache_layout
    return RankShape(declared + own, cache.block_bytes, len(cache.states), part.projections)
