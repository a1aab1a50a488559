"""The manifest, which describes a package's weights and compiled code."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Raw, Struct

from ltserve.spec.images import TowerShape
from ltserve.spec.layout import Layout
from ltserve.spec.options import SIXTEEN_BIT
from ltserve.spec.state import CacheLayout
from ltserve.spec.target import CPU, Target

FORMAT = 1
"""The version of the manifest, the text files and the weights. Every later release must read it."""

NATIVE_VERSION = 14
"""The version of `NativeCode` and of how a worker calls graphs and kernels. Older packages are rebuilt."""

MANIFEST = "extra/manifest.json"
PROGRAM = "extra/model.py"
KERNELS = "extra/kernels.so"
TEXT_FOLDER = "extra/checkpoint/"

OWN = "own."  # prefixes the stored name of a tensor that the model's code made, and not the checkpoint
TOWER = "tower."  # prefixes those of a vision tower and its projector
TOWER_ROWS = 384  # the most patches in one call of a tower's graph

MAX_ADAPTERS, MAX_LORA_RANK = 8, 16  # unless the options say otherwise

ModelKind = Literal["language", "embedding", "classification"]


def kind_with_article(kind: ModelKind) -> str:
    return f"{'an' if kind == 'embedding' else 'a'} {kind} model"


def tensor_member(name: str) -> str:
    return f"extra/weights/{name}.safetensors"


class TensorInfo(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]


class Manifest(Struct, frozen=True):
    format: int
    release: str  # of ltserve
    name: str
    origin: str  # a hub id and commit, or a folder's name and digest
    weights_digest: str  # of the tensors before we quantized them; it identifies an adapter's base
    architecture: str
    vocab_size: int
    context_length: int
    tensors: dict[str, TensorInfo]
    checksums: dict[str, str]  # SHA-256 of every other member that we read
    native_version: int
    native: Raw  # a `NativeCode`, decoded only if its version is ours
    matrices: dict[str, TensorInfo] = {}  # those that are quantized, each with its format and its shape in values
    kv_dtype: str = "auto"
    calibration: str | None = None  # a digest of the text
    max_adapters: int = MAX_ADAPTERS
    max_lora_rank: int = MAX_LORA_RANK
    layout: Layout = Layout()  # the graphs' parallel layout; the weights are stored unsharded
    kind: ModelKind = "language"
    target: Target = CPU  # the device that the graphs are compiled for
    tower_tensors: dict[str, TensorInfo] = {}  # these two are as `tensors` and `matrices`, for a vision tower
    tower_matrices: dict[str, TensorInfo] = {}

    @property
    def quant(self) -> str:
        return main_format([self.sixteen_bit_format, *(matrix.dtype for matrix in self.matrices.values())])

    @property
    def unquantized(self) -> dict[str, TensorInfo]:
        """The stored tensors that are neither the codes nor the scales of a quantized matrix."""
        return {
            name: stored
            for name, stored in self.tensors.items()
            if name not in self.matrices and name.rpartition(".")[0] not in self.matrices
        }

    @property
    def sixteen_bit_format(self) -> str:
        """The format that all of the checkpoint's unquantized matrices share."""
        matrices = (
            each for name, each in self.unquantized.items() if len(each.shape) == 2 and not name.startswith(OWN)
        )
        return "f16" if any(matrix.dtype == "float16" for matrix in matrices) else "bf16"


def main_format(formats: Iterable[str]) -> str:
    """Returns the format that names a model: the commonest of its quantized matrices, or else its 16-bit format."""
    counts = Counter(formats)
    return max(counts, key=lambda format: (format not in SIXTEEN_BIT, counts[format]))


def satisfies(format: str, asked: str | None) -> bool:
    return asked in (None, format) or (asked, format) == ("fp8", "fp8-block")


class WeightPart(Struct, frozen=True, omit_defaults=True):
    name: str
    shape: tuple[int, ...]  # as stored
    rows: tuple[int, int] | None = None  # the start and stop of this rank's shard, or None for all
    columns: tuple[int, int] | None = None

    @property
    def held(self) -> tuple[int, ...]:
        spans = self.rows, self.columns
        cut = (size if span is None else span[1] - span[0] for size, span in zip(self.shape, spans, strict=False))
        return *cut, *self.shape[2:]


class WeightSpec(Struct, frozen=True):
    """Says how stored tensors are joined into one that a graph reads. Equal specs share memory, which ties weights."""

    layout: Literal["packed", "float", "plain"]  # a matrix in the kernels' own order, float32, or as stored
    parts: tuple[WeightPart, ...]  # joined along the first dimension
    format: str = "bf16"  # of a packed matrix
    stacked: int = 1  # the number of experts; they divide the parts evenly, and each is packed separately

    @property
    def matrices(self) -> "list[WeightSpec]":
        each = len(self.parts) // self.stacked
        return [WeightSpec(self.layout, self.parts[i : i + each], self.format) for i in range(0, len(self.parts), each)]

    @property
    def rows(self) -> int:
        return sum(part.held[0] for part in self.parts)


class PerHead(Struct, frozen=True, array_like=True):
    """Says that a projection's experts are attention heads, each with some rows of one projection in PEFT."""

    source: "Projection"
    heads: int
    first_row: int  # among a head's rows of `source`
    transposed: bool = False


class Projection(Struct, frozen=True, array_like=True):
    """A matrix in the model's blocks, which an adapter may change."""

    name: str
    inputs: int
    outputs: int
    column: int  # where its outputs start among those of the fused layer
    split: bool = False  # by tensor parallelism; the sizes are then this rank's
    first_input: int = 0
    rows: tuple[tuple[int, int, int], ...] = ()  # the slices of PEFT's B that its outputs are; none means all, in order
    kind: Literal["linear", "router", "experts", "latent"] = "linear"  # "latent" is latent attention's up-projection
    experts: int = 1  # held by this rank, from `first_expert` on; each has its own factors
    first_expert: int = 0
    uses: int = 1  # experts that each token runs (top-k)
    per_head: PerHead | None = None
    by_default: bool = True  # whether a job adapts it without being told to

    @property
    def size(self) -> int:
        """The number of LoRA parameters per unit of rank."""
        return self.experts * (self.inputs + self.outputs)

    @property
    def in_peft(self) -> "Projection":
        """The projection whose factors an adapter stores for this one."""
        return self.per_head.source if self.per_head else self

    @property
    def is_parameter(self) -> bool:
        """Whether PEFT adapts it through `target_parameters`, as it is no `nn.Linear` in transformers."""
        return self.kind == "experts" or self.name.endswith(".weight")


class Platform(Struct, frozen=True):
    """What native code needs of a machine."""

    torch: str
    device: str
    os: str
    machine: str
    cpu_features: list[str]
    libraries: dict[str, str]  # the minimum symbol versions of the C and C++ libraries
    gpu_arch: str | None = None

    @property
    def target(self) -> Target:
        return Target(self.gpu_arch)


class Graph(Struct, frozen=True):
    library: str  # an archive member; the other files in its folder belong to it
    constants: dict[str, int]  # by their name in the graph: indices into `Rank.weights`


Role = Literal["stage", "head", "few_stage", "few_head", "sample", "log_softmax"]
"""A stage graph runs one pipeline stage's blocks, and a head graph turns hidden states into the rank's logits.
The rest are for GPUs only: the same two compiled for few tokens, and the ops that follow the logits.
"""


class Rank(Struct, frozen=True):
    graphs: dict[Role, Graph]
    input_width: int  # the width of the activations from the previous pipeline stage
    weights: list[WeightSpec]
    weight_bytes: int  # in memory
    layers: int
    cache: CacheLayout
    projections: list[Projection]

    @property
    def block_bytes(self) -> int:
        return self.cache.block_bytes


class Tower(Struct, frozen=True):
    """A vision tower's graphs, as `VisionTower` describes them. Their constants are indices into `weights`."""

    shape: TowerShape
    weights: list[WeightSpec]
    embed: Graph
    blocks: list[tuple[Graph, Graph]]
    mergers: list[tuple[int, Graph]]


class NativeCode(Struct, frozen=True):
    platform: Platform
    ranks: list[Rank]
    width: int  # the hidden size
    max_tokens: int  # in one call of a graph
    block_size: int
    windows: list[int]  # of each cache group; 0 if its layers see the whole sequence
    projections: list[Projection]  # of the whole model, as PEFT has them
    long_rope_after: int = 0  # a longer sequence uses LongRoPE's long factors; 0 without LongRoPE
    slot_blocks: int = 0  # that a sequence's recurrent state takes; 0 without recurrent layers
    tower: Tower | None = None

    @property
    def weight_bytes(self) -> int:
        return sum(rank.weight_bytes for rank in self.ranks)

    @property
    def block_bytes(self) -> int:
        return sum(rank.block_bytes for rank in self.ranks)
