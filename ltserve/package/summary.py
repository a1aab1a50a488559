"""What `lt-compile --inspect` prints. It runs none of the package's code."""

import math
from collections import Counter

from ltserve.package.manifest import KERNELS, PROGRAM, tensor_member
from ltserve.package.reader import AnyPackage, Package
from ltserve.package.stock import StockPackage
from ltserve.package.tensor_package import TensorPackage
from ltserve.spec.errors import LtserveError


def summary(package: AnyPackage) -> str:
    """Reads every member, so it raises if any is damaged."""
    rows = _rows(package) if isinstance(package, Package) else _tensor_rows(package)
    return "\n".join(f"{name:13} {value}" for name, value in rows.items())


def _tensor_rows(package: TensorPackage | StockPackage) -> dict[str, str]:
    rows = {"model": "a tensor model from PyTorch's own packager"}
    if isinstance(package, TensorPackage):
        manifest = package.manifest
        rows = {
            "model": f"a tensor model, {sum(len(package.read(member)) for member in manifest.checksums) / 1e6:.1f} MB",
            "format": f"{manifest.format}, written by ltserve {manifest.release}",
            "checksums": f"all {len(manifest.checksums)} match",
        }
    try:
        signature = package.native()
    except LtserveError as error:
        return rows | {"runs here": f"no: {error}"}
    for side, ports in ("input", signature.inputs), ("output", signature.outputs):
        rows |= {f"{side} {i}": f"{port.name}, {port.datatype} {list(port.shape)}" for i, port in enumerate(ports)}
    return rows | {"runs here": "yes"}


def _rows(package: Package) -> dict[str, str]:
    manifest = package.manifest
    for member in manifest.checksums:
        package.read(member)
    values: Counter[str] = Counter()
    for stored in (manifest.unquantized | manifest.matrices).values():
        values[stored.dtype] += math.prod(stored.shape)
    weight_bytes = sum(package.size(tensor_member(name)) for name in manifest.tensors)
    tower_bytes = sum(package.size(tensor_member(name)) for name in manifest.tower_tensors)
    return {
        "model": manifest.name,
        "kind": f"{manifest.kind} model",
        "origin": manifest.origin,
        "base digest": manifest.weights_digest,
        "architecture": manifest.architecture + (", built by its own model.py" * (PROGRAM in manifest.checksums)),
        "vocabulary": f"{manifest.vocab_size} tokens",
        "context": f"{manifest.context_length} tokens",
        "weights": f"{len(manifest.tensors)} tensors, {weight_bytes / 1e6:.1f} MB",
        "values": ", ".join(f"{count:,} {dtype}" for dtype, count in values.most_common()),
        "vision tower": f"{len(manifest.tower_tensors)} tensors, {tower_bytes / 1e6:.1f} MB" if tower_bytes else "none",
        "quantization": manifest.quant + (f", calibrated on {manifest.calibration}" if manifest.calibration else ""),
        "adapters": f"{manifest.max_adapters} slots of rank {manifest.max_lora_rank}",
        "text files": ", ".join(package.text_files()),
        "format": f"{manifest.format}, written by ltserve {manifest.release}",
        "checksums": f"all {len(manifest.checksums)} match",
        **_native_rows(package),
    }


def _native_rows(package: Package) -> dict[str, str]:
    try:
        native = package.native()
    except LtserveError as error:
        return {"runs here": f"no: {error}"}
    needs, kv_dtype = native.platform, package.manifest.kv_dtype.replace("auto", "f16")
    graphs = {graph.library for rank in native.ranks for graph in rank.graphs.values()}
    layout, windows = package.manifest.layout, sorted(set(native.windows) - {0})
    per_token = [len(native.windows) * rank.block_bytes // native.block_size for rank in native.ranks]
    slot_bytes = native.slot_blocks * native.block_bytes
    return {
        "native code": f"{len(graphs)} graphs, {sum(map(package.size, graphs)) / 1e6:.1f} MB; "
        f"kernels, {package.size(KERNELS) / 1e6:.1f} MB",
        "layout": f"tp {layout.tp}, pp {layout.pp}" + ", whole experts on each rank" * layout.ep,
        **{
            f"rank {i}": f"{rank.weight_bytes / 1e6:.1f} MB of weights, {per_token[i]} bytes of KV a token"
            for i, rank in enumerate(native.ranks)
        },
        "KV cache": f"{kv_dtype}, {sum(per_token)} bytes a token"
        + "".join(f"; some layers keep only the last {window} tokens" for window in windows),
        **({"recurrent": f"{slot_bytes / 1e6:.2f} MB of state for each request"} if slot_bytes else {}),
        "built for": f"torch {needs.torch}, {needs.gpu_arch or needs.device}, {needs.os} {needs.machine}",
        "CPU features": " ".join(needs.cpu_features) or "none",
        "libraries": ", ".join(f"{family} {version}" for family, version in needs.libraries.items()) or "any",
        "runs here": "yes",
    }
