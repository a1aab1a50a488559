"""What a package says about itself."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Raw, Struct

from ltserve.spec.layout import Layout
from ltserve.spec.options import SIXTEEN_BIT
from ltserve.spec.state import CacheLayout
from ltserve.spec.target import CPU, Target

FORMAT = 1
"""Of the manifest, the text files and the weights, which every later release must read."""

NATIVE_VERSION = 9
"""Of `NativeCode` and of how a worker calls the graphs and kernels. A package with another is rebuilt, not migrated."""

MANIFEST = "extra/manifest.json"
PROGRAM = "extra/model.py"
KERNELS = "extra/kernels.so"
TEXT_FOLDER = "extra/checkpoint/"

OWN = "own."
"""Starts the stored name of a tensor that the model's code made, as against one from the checkpoint."""

MAX_ADAPTERS, MAX_LORA_RANK = 8, 16  # unless the options say otherwise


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
    weights_digest: str  # of the tensors before we quantized them: what an adapter belongs to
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
    layout: Layout = Layout()  # that the graphs are for; the weights are stored whole
    kind: Literal["language", "embedding"] = "language"
    target: Target = CPU  # that the graphs are for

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
        matrices = (each for name, each in self.unquantized.items() if len(each.shape) > 1 and not name.startswith(OWN))
        return "f16" if any(matrix.dtype == "float16" for matrix in matrices) else "bf16"


def main_format(formats: Iterable[str]) -> str:
    """The format that a model goes by: the commonest among its quantized matrices, or else its 16-bit format."""
    counts = Counter(formats)
    return max(counts, key=lambda format: (format not in SIXTEEN_BIT, counts[format]))


def satisfies(format: str, asked: str | None) -> bool:
    return asked in (None, format) or (asked, format) == ("fp8", "fp8-block")


class WeightPart(Struct, frozen=True, omit_defaults=True):
    name: str
    shape: tuple[int, ...]  # as stored
    rows: tuple[int, int] | None = None  # the first and the end of those that a rank holds, if not all
    columns: tuple[int, int] | None = None

    @property
    def held(self) -> tuple[int, ...]:
        spans = self.rows, self.columns
        cut = (size if span is None else span[1] - span[0] for size, span in zip(self.shape, spans, strict=False))
        return *cut, *self.shape[2:]


class WeightSpec(Struct, frozen=True):
    """How stored tensors become one that a graph reads. Equal specs are one tensor in memory: that is weight tying."""

    layout: Literal["packed", "float", "plain"]  # a matrix in the kernels' own order, float32, or as stored
    parts: tuple[WeightPart, ...]  # joined along the first dimension
    format: str = "bf16"  # of a packed matrix
    stacked: int = 1  # experts, which share out the parts, and are each packed on their own

    @property
    def matrices(self) -> "list[WeightSpec]":
        each = len(self.parts) // self.stacked
        return [WeightSpec(self.layout, self.parts[i : i + each], self.format) for i in range(0, len(self.parts), each)]

    @property
    def rows(self) -> int:
        return sum(part.held[0] for part in self.parts)


class Projection(Struct, frozen=True, array_like=True):
    """A matrix in the model's blocks, which an adapter may change."""

    name: str
    inputs: int
    outputs: int
    column: int  # its first, in the layer that computes it along with others
    split: bool = False  # among the ranks of a stage; the sizes are then this rank's, from these places on
    first_input: int = 0
    first_output: int = 0
    runs: int = 1  # its outputs are so many equal runs, such as gates and values, and a rank has the same part of each
    kind: Literal["linear", "router", "experts"] = "linear"  # to PEFT, the last two are parameters and not modules
    experts: int = 1  # that are held, from `first_expert` on; each has factors of its own
    first_expert: int = 0
    uses: int = 1  # by each token

    @property
    def size(self) -> int:
        """Of its factors, for each unit of rank."""
        return self.experts * (self.inputs + self.outputs)


class Platform(Struct, frozen=True):
    """What native code needs of a machine."""

    torch: str
    device: str
    os: str
    machine: str
    cpu_features: list[str]
    libraries: dict[str, str]  # the least symbol versions of the C and C++ libraries
    gpu_arch: str | None = None

    @property
    def target(self) -> Target:
        return Target(self.gpu_arch)


class Graph(Struct, frozen=True):
    library: str  # a member; the rest of its folder belongs with it
    constants: dict[str, int]  # by their name in the graph: indices into `Rank.weights`


Role = Literal["stage", "head", "few_stage", "few_head", "sample", "log_softmax"]
"""A stage goes from tokens, or what the stage before sends, to what the next takes, or hidden states. A head goes from
those to the rank's share of the logits. The rest are a GPU's: these two for few tokens, and what follows the logits.
"""


class Rank(Struct, frozen=True):
    graphs: dict[Role, Graph]
    carried: int  # the width of what the stage before sends
    weights: list[WeightSpec]
    weight_bytes: int  # in memory
    cache: CacheLayout
    projections: list[Projection]

    @property
    def block_bytes(self) -> int:
        return self.cache.block_bytes


class NativeCode(Struct, frozen=True):
    platform: Platform
    ranks: list[Rank]
    width: int  # of a hidden state
    max_tokens: int  # in one call of a graph
    block_size: int
    windows: list[int]  # of each cache group; 0 if its layers see the whole sequence
    projections: list[Projection]  # of the whole model

    @property
    def weight_bytes(self) -> int:
        return sum(rank.weight_bytes for rank in self.ranks)

    @property
    def block_bytes(self) -> int:
        return sum(rank.block_bytes for rank in self.ranks)
