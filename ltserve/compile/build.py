"""Builds a package, from reading the model to checking the compiled result."""

import gc
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from ltserve import __version__, text
from ltserve.compile import archive, layerwise, merge, precision, ranks, tensor_model, tensors
from ltserve.compile.export import export
from ltserve.compile.progress import stage
from ltserve.compile.tower import TowerBuild
from ltserve.compile.verify import verify
from ltserve.host import accelerators, limits
from ltserve.host.files import atomic_write, digest
from ltserve.kernels import build, device, library, ops
from ltserve.kernels.device import Device
from ltserve.models import program, sharding
from ltserve.models.checkpoint import store_of
from ltserve.models.language_model import Encoder, LanguageModel
from ltserve.models.tensor_model import TensorModel
from ltserve.models.vision.text_model import accept_images
from ltserve.package import manifest, sources
from ltserve.package.manifest import Manifest, TensorInfo, WeightSpec
from ltserve.package.reader import Package, open_any
from ltserve.package.stock import StockPackage
from ltserve.package.tensor_package import TensorPackage
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import FOUR_BIT, SIXTEEN_BIT, BuildJob, BuildSpec
from ltserve.spec.target import CPU, Target
from ltserve.text.classification import ClassifierTokenizer
from ltserve.text.sentences import EmbedderTokenizer

CALIBRATION_WINDOWS = 48
_FOR_DECODERS = ("calibrate", "merge", "tp", "pp", "ep", "max_adapters", "max_lora_rank")
_TEXT_CHECKS: dict[manifest.ModelKind, Callable[[dict[str, bytes], int], object]] = {
    "language": text.check,
    "embedding": EmbedderTokenizer,
    "classification": ClassifierTokenizer,
}


def run(job: BuildJob) -> str:
    """Builds the package if the job has an output. Returns a digest of everything that the package depends on."""
    cxx = build.compiler()
    with stage("Reading the model"):
        old = open_any(Path(job.spec.model)) if sources.kind_of(job.spec) == "package" else None
        if isinstance(old, StockPackage):
            raise LtserveError(f"{old.name} is from PyTorch's own packager; give it to lt-serve as is, with no options")
        loaded = old if isinstance(old, TensorPackage) else program.load(job.spec)
    if isinstance(loaded, program.Program):
        return _build_language_model(job, loaded, old.manifest if isinstance(old, Package) else None, cxx)
    _refuse(job.spec, "a tensor model", "quant", "kv_dtype", *_FOR_DECODERS)
    with stage("Tracing the graph"):
        source = tensor_model.trace(loaded) if isinstance(loaded, TensorModel) else tensor_model.restore(loaded)
        identity = tensor_model.identity(source)
    if job.output is not None:
        tensor_model.write(source, Path(job.output), cxx)
    return identity


def _refuse(spec: BuildSpec, kind: str, *options: str) -> None:
    if spec.device == "cuda" or spec.cuda_arch:
        raise LtserveError(f"only language models run on a GPU, and {spec.model} is {kind}; use --device cpu")
    neutral = ("tp", 1), ("pp", 1), ("ep", False)
    for option in options:
        if (value := getattr(spec, option)) is not None and (option, value) not in neutral:
            raise LtserveError(f"--{option.replace('_', '-')} does not apply to {kind}, which {spec.model} is")


def _build_language_model(job: BuildJob, loaded: program.Program, old: Manifest | None, cxx: str) -> str:
    model = loaded.model
    if encoder := isinstance(model, Encoder):
        _refuse(job.spec, kind := manifest.kind_with_article(model.kind), "kv_dtype", *_FOR_DECODERS)
        if job.spec.quant in FOUR_BIT:
            raise LtserveError(f"--quant {job.spec.quant} does not apply to {kind}; use int8 or fp8")
    target = CPU if encoder else _target(job.spec, old)
    with stage("Reading the checkpoint"):
        tower = TowerBuild.of(model, job.spec, target)
        model = merge.apply(model, job.spec)
        if tower:
            accept_images(model, tower.shape)
        store = store_of(model.checkpoint)
        origin = store.origin
        samples = _calibration(model, job.spec.calibrate)
        calibration = digest(*(ids.numpy().tobytes() for ids in samples)) if samples else store.calibration
    layout = job.spec.layout(old.layout if old else None)
    sharding.check(model, layout)  # before the weights are downloaded
    with stage("Choosing the weight formats"):
        kv_dtype = precision.assign(model, store, job.spec, store.formats(), target)
    with stage("Building the kernels"):
        kernels = build.library(cxx)
        library.load(kernels, limits.cores())
        ops.register_shape_rules()
    with stage("Tracing the graphs"):
        exported = export(model)
        _TEXT_CHECKS[model.kind](store.files, exported.vocab_size)
    tensors.check_names(store, exported.weights)
    tensors.restore_own(store, exported.own)
    identity = digest(
        origin,
        loaded.source or b"",
        repr((exported.weights, model.context_length, calibration, tower and tower.specs)),
        *map(exported.digest, exported.graphs.values()),
    )
    if job.output is None:
        return identity

    target_device = Device.open(target)
    with stage("Compiling the graphs"), device.using(target_device):
        members, native = ranks.compile_ranks(model, exported, layout, kernels, cxx, tower)
    members |= {manifest.TEXT_FOLDER + name: data for name, data in store.files.items()}
    if loaded.source is not None:
        members[manifest.PROGRAM] = loaded.source

    # In 4 bits, knowing which inputs are large cuts the KL divergence by a quarter, even with no calibration text.
    moments: Iterable[tuple[WeightSpec, Tensor]] = ()
    if job.spec.quant in FOUR_BIT and not store.formats():
        sequences = samples or [layerwise.random_tokens(model, exported.vocab_size)]
        moments = layerwise.moments(model, sequences, whole=bool(samples))

    with atomic_write(Path(job.output)) as file:
        title = "Calibrating and writing the weights" if samples else "Writing the weights"
        with stage(title) as show, archive.writing(file) as out:
            sizes = {part.name: math.prod(part.shape) for spec in exported.weights for part in spec.parts}
            written, total = 0, sum(sizes.values())
            for name, tensor in tensors.stored(
                store, exported.weights, exported.own, moments, target_device.torch_device
            ):
                out.add_tensor(name, tensor)
                written += sizes.get(name, 0)
                show(f"{written / total:.0%}, at {name}")
            text_tensors = dict(out.tensors)
            for name, tensor in tower.stored() if tower else ():
                out.add_tensor(name, tensor)
                show(f"at {name}")
            weights_digest = store.weights_digest
            store.check_unchanged()
            for member, data in members.items():
                out.add(member, data)
            out.add_manifest(
                manifest.MANIFEST,
                Manifest(
                    format=manifest.FORMAT,
                    release=__version__,
                    name=store.name,
                    origin=origin,
                    weights_digest=weights_digest,
                    architecture=str(model.checkpoint.config.get("model_type", "custom")),
                    vocab_size=exported.vocab_size,
                    context_length=model.context_length,
                    tensors=text_tensors,
                    checksums=out.checksums,
                    native_version=manifest.NATIVE_VERSION,
                    native=msgspec.Raw(msgspec.json.encode(native)),
                    matrices=_quantized(exported.weights),
                    kv_dtype=kv_dtype,
                    calibration=calibration,
                    layout=layout,
                    target=target,
                    kind=model.kind,
                    tower_tensors={name: info for name, info in out.tensors.items() if name not in text_tensors},
                    tower_matrices=_quantized(tower.specs if tower else []),
                    **_chosen(("max_adapters", "max_lora_rank"), old, job.spec),
                ),
            )
        with stage("Checking compiled against eager"), device.using(target_device):
            for rank in range(layout.size):
                with program.wrapping_errors("running the compiled model", (RuntimeError,)):
                    verify(Package.open(Path(file.name)), rank, sharding.shard_for_rank(model, layout, rank))
                gc.collect()  # the next rank needs this one's memory
            if tower:
                tower.verify(Package.open(Path(file.name)))
    return identity


def _quantized(weights: Iterable[WeightSpec]) -> dict[str, TensorInfo]:
    scaled = (spec for spec in weights if spec.format not in SIXTEEN_BIT)
    return {part.name: TensorInfo(spec.format, part.shape) for spec in scaled for part in spec.parts}


def _target(spec: BuildSpec, old: Manifest | None) -> Target:
    if old and spec.device == "auto" and not spec.cuda_arch and (old.target == CPU or accelerators.usable(old.target)):
        return old.target
    return accelerators.choose(spec.device, spec.cuda_arch)[0]


def _chosen(names: tuple[str, ...], old: object, spec: BuildSpec) -> dict[str, Any]:
    """Returns these settings from the options, or else from the package that is being rebuilt."""
    chosen = ((name, getattr(source, name, None)) for source in (old, spec) for name in names)
    return {name: value for name, value in chosen if value is not None}


def _calibration(model: LanguageModel, text: str | None) -> list[Tensor]:
    """Returns the calibration sequences, spaced evenly over the text."""
    windows = layerwise.windows(Path(text), model) if text else []
    count = min(len(windows), CALIBRATION_WINDOWS)
    return [windows[i * len(windows) // count] for i in range(count)]
