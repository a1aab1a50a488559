"""GraniteMoE, with or without a shared expert: Llama with experts, and four constant factors."""

from torch import Tensor

from ltserve.layers import Experts, GatedMLP
from ltserve.models import llama
from ltserve.models.checkpoint import Checkpoint, convert_tensors
from ltserve.models.config import DecoderConfig, ExpertCount, Positive
from ltserve.models.language_model import LanguageModel

_PARTS = {"input_linear.weight": ["gate_proj", "up_proj"], "output_linear.weight": ["down_proj"]}


class GraniteMoeConfig(DecoderConfig, kw_only=True):
    model_type: str
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2
    shared_intermediate_size: int = 0
    embedding_multiplier: Positive = 1
    attention_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = GraniteMoeConfig.read(checkpoint.config)
    convert_tensors(checkpoint, _split)

    def shared(name: str) -> GatedMLP | None:
        if config.model_type != "granitemoeshared" or config.shared_intermediate_size <= 0:
            return None
        mlp = GatedMLP(name, config.hidden_size, config.shared_intermediate_size)
        mlp.gate_up.set_peft_name(f"{name}.input_linear")
        mlp.down.set_peft_name(f"{name}.output_linear")
        return mlp

    def block(name: str) -> llama.LlamaBlock:
        experts = Experts(
            f"{name}.block_sparse_moe",
            config.hidden_size,
            config.intermediate_size,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            router="router",
            shared=shared(f"{name}.shared_mlp"),
        )
        layers = llama.attention(name, config, scale=config.attention_multiplier), experts
        scaled = (llama.ScaledOutput(layer, config.residual_multiplier) for layer in layers)
        return llama.LlamaBlock(name, config, *scaled)

    model = llama.from_blocks(checkpoint, config, map(block, llama.block_names(config)))
    model.embed = llama.ScaledOutput(model.embed, config.embedding_multiplier)
    model.norm = llama.ScaledOutput(model.norm, 1 / config.logits_scaling)
    return model


def _split(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Splits the checkpoint's stacked experts, and each one's fused gate and up projections."""
    module, *ending = name.rsplit(".", 2)
    if not (parts := _PARTS.get(".".join(ending))) or tensor.ndim < 2:
        return {name.replace(".router.layer.", ".router."): tensor}
    owners = {module: tensor} if tensor.ndim == 2 else {f"{module}.experts.{e}": own for e, own in enumerate(tensor)}
    return {
        f"{owner}.{part}.weight": rows
        for owner, matrix in owners.items()
        for part, rows in zip(parts, matrix.tensor_split(len(parts)), strict=True)
    }
