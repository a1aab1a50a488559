"""The memory that each process takes before any request. For the measurements, see docs/reference/performance.md."""

from ltserve.host import accelerators
from ltserve.profiling.budget import GAPS
from ltserve.profiling.shape import ModelShape, token_bytes
from ltserve.spec.images import MAX_PIXELS, TowerShape
from ltserve.spec.memory import Bytes
from ltserve.spec.target import CUDA_GRAPH_SIZES
from ltserve.spec.training import MAX_RANK

MIB = 1 << 20
GPU_BUILD = 125 * MIB * bool(accelerators.torch_builds())  # what a GPU build of torch adds, even unused
WORKER_RUNTIME, WORKER_LIBRARIES = 163 * MIB + GPU_BUILD, 84 * MIB + GPU_BUILD
RANK_RUNTIME, RANK_LIBRARIES = 220 * MIB + GPU_BUILD, 120 * MIB + GPU_BUILD  # distributed jobs use more of torch
FRONT_RUNTIME, FRONT_LIBRARIES = 52 * MIB, 26 * MIB
TOKENIZER_BYTES = 500  # for each token of the vocabulary
CUDA_RUNTIME = 1024 * MIB  # an estimate of the CUDA context with cuBLAS and NCCL
MARGIN = 24 * MIB  # for each process
IMAGE_DECODING = 2 * 4 * MAX_PIXELS  # the largest image, and a rotated or converted copy
POOL_CHUNKS = 256  # a GPU's KV pool is lent in this many pieces, each of whole pages of 2 MiB
GROUP_BYTES = 2 * MIB  # for each process group that a rank belongs to


def front(shape: ModelShape) -> Bytes:
    held: Bytes = {"runtime": FRONT_RUNTIME + TOKENIZER_BYTES * shape.vocab_size, "libraries": FRONT_LIBRARIES}
    return held | {"images": shape.tower.cache_bytes + IMAGE_DECODING} if shape.tower else held


def worker(shape: ModelShape, rank: int, local_ranks: int) -> Bytes:
    layout, device = shape.layout, shape.target.device
    groups = (layout.size > 1) + (layout.tp > 1) + 3 * (layout.pp > 1)
    draft = shape.draft if rank == 0 else None
    return {
        "weights": shape.ranks[rank].weight_bytes,
        "draft_model": draft.ranks[0].weight_bytes + draft.draft_blocks * draft.ranks[0].block_bytes if draft else 0,
        "images": tower(shape.tower) if shape.tower and rank == 0 else 0,
        "activations": step(shape),
        "communication": groups * GROUP_BYTES,
        "runtime": WORKER_RUNTIME if device == "cpu" else CUDA_RUNTIME,
        "libraries": WORKER_LIBRARIES // local_ranks if device == "cpu" else 0,
    }


def step(shape: ModelShape) -> int:
    """The bytes of the largest step: a block's activations, or the logits with their log-probabilities and shards."""
    block = max(token_bytes(share.projections) // max(1, share.layers) for share in shape.ranks)
    if shape.slot_blocks:  # a hybrid's blocks differ, and a mixer holds its inputs, their convolution and its output
        outputs = [p.uses * (p.column + p.outputs) for share in shape.ranks for p in share.projections]
        block = max(block, 3 * 4 * max(outputs, default=0))
    states = 4 * shape.hidden_size * (3 + shape.layout.tp)
    if shape.target.arch:  # a matmul's rounded inputs, and room for three adapters' terms at any rank
        block += block // 2 + 3 * 4 * MAX_RANK
    rows = min(shape.max_tokens, shape.target.head_rows(shape.vocab_size))
    logits = 4 * rows * shape.vocab_size * (2 if shape.layout.tp == 1 else 3)
    captured = min(shape.max_tokens, CUDA_GRAPH_SIZES[-1]) * (states + block) if shape.target.arch else 0
    own = int((captured + shape.max_tokens * states + max(shape.max_tokens * block, logits)) * (1 + GAPS))
    return max(own, step(shape.draft) if shape.draft else 0, shape.tower.step_bytes if shape.tower else 0)


def tower(shape: TowerShape) -> int:
    """A vision tower's weights, and the largest tile's pixels, hidden states, keys and values, and embeddings."""
    patch = 6 * shape.patch**2 + 4 * (shape.width + shape.qkv_width) + 4 * shape.kv_heads * (shape.head_dim + 31)
    return shape.weight_bytes + shape.max_patches * (patch + 3 * 4 * shape.embedding_width // shape.merge**2)


def pool_rounding(shape: ModelShape, size: int) -> int:
    """What a GPU's KV pool of `size` bytes may hold beyond its blocks, as each layer's is mapped in whole chunks."""
    return size // POOL_CHUNKS + 6 * MIB * sum(share.layers for share in shape.ranks) // shape.layout.size


def headroom(ranks: int, adapter_bytes: int) -> int:
    """Bytes kept for what no ledger counts: requests and their text, kernel scratch, and an adapter being loaded."""
    return (1 + ranks) * (MARGIN + adapter_bytes)
