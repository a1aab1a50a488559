"""Works out a model's shape from its config, without reading weights, tracing graphs or building kernels."""

from pathlib import Path

import msgspec

from ltserve.compile import precision
from ltserve.compile.export import max_tokens
from ltserve.compile.tower import TowerBuild
from ltserve.host import accelerators
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.kernels.library import BLOCK_SIZE
from ltserve.layers import Linear
from ltserve.layers.recurrent import Scan, ShortConv
from ltserve.layers.weight import weights_of
from ltserve.models import program, sharding
from ltserve.models.checkpoint import FolderStore, store_of
from ltserve.models.language_model import Encoder, LanguageModel, attention_layers, expert_layers, token_embedding
from ltserve.models.mapped import MappedStore
from ltserve.models.store import TensorStore
from ltserve.package import sources
from ltserve.package.manifest import main_format
from ltserve.package.reader import Package
from ltserve.profiling.shape import Exchanges, Mixing, ModelShape, RankShape, count_parameters, has_key_bias, is_tied
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec, OutlineJob
from ltserve.spec.target import Target
from ltserve.worker.weights import held_bytes


def run(job: OutlineJob) -> str:
    """Writes each spec's shape, or an error message, to the job's output file."""
    Path(job.output).write_bytes(msgspec.msgpack.encode([_shape_or_error(spec) for spec in job.specs]))
    return job.output


def _shape_or_error(spec: BuildSpec) -> ModelShape | str:
    try:
        return shape_of(spec)
    except LtserveError as error:
        return str(error)


def shape_of(spec: BuildSpec) -> ModelShape:
    loaded = program.load(spec)
    if not isinstance(loaded, program.Program) or isinstance(model := loaded.model, Encoder):
        raise LtserveError(f"a plan needs a language model, and {spec.model} is not one; serve it, and profile its URL")
    if tower := TowerBuild.of(model, spec, _target(spec), read_weights=False):
        model.tower = tower.shape
    return describe(model, spec, _prequantized(model, store_of(model.checkpoint)), _target(spec), read_weights=False)


def describe(
    model: LanguageModel, spec: BuildSpec, given: dict[str, str], target: Target, *, read_weights: bool
) -> ModelShape:
    """Returns the model's shape. As a side effect, `precision.assign` sets the formats of its matrices."""
    old = Package.open(Path(spec.model)).manifest.layout if sources.kind_of(spec) == "package" else None
    store, layout = store_of(model.checkpoint), spec.layout(old)
    matrices = [weight for weight in weights_of(model) if weight.spec.layout == "packed"]
    sharding.check(model, layout)
    kv_dtype = precision.assign(model, store, spec, given, target, read_weights=read_weights)
    table = token_embedding(model)
    with device.using(Device(target)):
        step_tokens = max_tokens(model)
        shares = [_rank_shape(sharding.shard_for_rank(model, layout, rank)) for rank in range(layout.size)]
    return ModelShape(
        store.name,
        main_format(weight.spec.format for weight in matrices),
        kv_dtype,
        layout,
        shares,
        model.peft_projections,
        table.width,
        table.vocab_size,
        model.context_length,
        BLOCK_SIZE,
        step_tokens,
        count_parameters(weight.spec for weight in weights_of(model)),
        target=target,
        windows=model.windows,
        long_rope_after=model.long_rope_after,
        slot_blocks=sharding.slot_blocks(model, layout),
        tower=model.tower,
        tied=is_tied((weight.spec for weight in weights_of(model)), table.vocab_size, table.width),
        key_bias=has_key_bias(weight.spec for weight in weights_of(model)),
    )


def _target(spec: BuildSpec) -> Target:
    """Returns the target to plan for. With `--device cuda` and no GPU named or found, it is one with every format."""
    if spec.device != "cpu" and (spec.cuda_arch or (spec.device == "cuda" and not accelerators.detect()[0])):
        return accelerators.parse_arch(spec.cuda_arch or "sm_90")
    return accelerators.choose(spec.device, spec.cuda_arch)[0]


def _prequantized(model: LanguageModel, store: TensorStore) -> dict[str, str]:
    """Returns the pre-quantized matrices' formats. A folder's are inferred: tools quantize the blocks' linears."""
    folder = store.original if isinstance(store, MappedStore) else store
    if not isinstance(folder, FolderStore):
        return store.formats()
    formats: dict[str, str] = {}
    for projection, parts in model.lora_targets.items():  # these have the names that transformers gives the layers
        schemes = folder.quantization.schemes(projection.name) if folder.quantization else []
        if folder.quantization and projection.kind == "experts":  # a config may list them one by one
            schemes = schemes or folder.quantization.schemes(parts[0].name.removesuffix(".weight"))
        if schemes and projection.kind != "router" and not projection.per_head:
            formats |= {part.name: schemes[0].format for part in parts}
    return formats


def _rank_shape(part: LanguageModel) -> RankShape:
    declared = sum(map(held_bytes, {weight.spec for weight in weights_of(part)}))
    own = sum(tensor.nbytes for tensor in (*part.parameters(), *part.buffers()))
    return RankShape(
        declared + own, part.cache_layout.block_bytes, len(part.blocks), part.projections, _exchanges(part)
    )


def _exchanges(part: LanguageModel) -> Exchanges:
    layers, mixtures = list(part.blocks.modules()), expert_layers(part)
    sums = [
        each.outputs if each.split == "inputs" else each.inputs
        for each in layers
        if isinstance(each, Linear) and each.split
    ]
    sums += (width for each in mixtures if each.down.split for width in (each.gate_up.inputs, each.down.outputs))
    mixers = [Mixing(2 * each.channels) for each in layers if isinstance(each, ShortConv)]
    for scan in (each for each in layers if isinstance(each, Scan)):
        gates = 1 if scan.skip else 2
        mixers.append(Mixing(scan.heads * (2 * scan.value_dim + gates), 2 * scan.groups * scan.key_dim, scan.groups))
    for heads, dim in ((each.head_config, each.head_dim) for each in attention_layers(part)):
        mixers.append(
            Mixing(2 * heads.queries * dim, (2 - heads.latent) * heads.kv * dim, heads.kv, 2 * heads.kv * dim)
        )
    dispatched = [each.top_k * each.gate_up.inputs for each in mixtures]
    return Exchanges(sums, mixers, dispatched, sharding.can_split_tokens(part))
