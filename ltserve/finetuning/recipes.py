"""Turning "auto" into numbers, from the sizes of the model and the data."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from ltserve.package.lora_config import LoraConfig, is_named
from ltserve.package.manifest import Projection
from ltserve.spec.errors import LtserveError, format_names
from ltserve.spec.training import GrpoSettings, Method, Recipe, Settings
from ltserve.text.files import read_model_config

T = TypeVar("T")

RANK = 8
ENOUGH_STEPS = 128  # below this, a job gets smaller batches and then more epochs
MAX_CHECKPOINTS = 1000
MAX_STEPS = 1_000_000

# Peak rates for a batch of 8 and a hidden size of 1,024. DPO's are low, as its loss can wreck the model's language.
_LEARNING_RATES = {
    ("adamw", "supervised"): 8e-4,
    ("adamw", "dpo"): 1.5e-4,
    ("adamw", "grpo"): 2e-4,
    ("sgd", "supervised"): 0.3,
    ("sgd", "dpo"): 0.05,
    ("sgd", "grpo"): 0.05,
}
_MUON_FACTOR = 4  # Muon's update has an RMS of 0.2, where AdamW's is near 1 in a job as short as an adapter's
_FULL_SHARE = 1 / 16  # full fine-tuning's rate, relative to an adapter's
ADAPTER_SETTINGS = "rank", "alpha", "dropout", "target_modules"


def max_length(settings: Settings, context: int) -> int:
    if (settings.max_length or 0) > context:
        raise LtserveError(f"max_length is {settings.max_length}, and the model's context is {context}")
    return settings.max_length or context


def check_validation(settings: Settings, *, has_file: bool) -> None:
    if has_file and settings.validation_split:
        raise LtserveError("give either a validation file or a validation split, and not both")
    if settings.early_stopping_patience and not (has_file or settings.validation_split):
        raise LtserveError("early stopping needs a validation file or a validation split")


def lora_config(
    settings: Settings, projections: Sequence[Projection], start: LoraConfig | None, limit: int, *, full: bool = False
) -> LoraConfig:
    """The adapter's rank, alpha and targets. `limit` is the highest rank that can be served."""
    if full:
        return LoraConfig([])
    if start:
        for name, existing in ("rank", start.r), ("alpha", start.lora_alpha):
            if (given := getattr(settings, name)) not in (None, existing):
                raise LtserveError(f"{name} is {given}, and the adapter to start from has {existing}; leave it out")
        if (given := settings.target_modules) and any(is_named(p, given) != start.targets(p) for p in projections):
            raise LtserveError(f"target_modules is {given}, and the adapter to start from has others; leave it out")
        return start
    if (rank := settings.rank or min(RANK, limit)) > limit:
        raise LtserveError(f"rank is {rank}, and this server's adapters have at most {limit}; see --max-lora-rank")
    usual = list(dict.fromkeys(_short_name(layer) for layer in projections if layer.by_default))
    if not (targets := usual if settings.target_modules in (None, ["all-linear"]) else settings.target_modules):
        raise LtserveError("this model's blocks have no Linear layer to adapt")
    for target in targets:
        if not any(is_named(projection, [target]) for projection in projections):
            raise LtserveError(
                f"target_modules names {target!r}, which this model lacks; "
                f"it has {format_names(set(map(_short_name, projections)), 20)}"
            )
    return LoraConfig(targets, rank, settings.alpha or 2 * rank)


def _short_name(projection: Projection) -> str:
    return projection.name.removesuffix(".weight").rpartition(".")[2]


class _Mixture(Struct):
    model_type: str = ""
    router_aux_loss_coef: Annotated[float, Meta(ge=0)] = 0.001
    n_routed_experts: int | None = None
    use_expert_bias: bool = False

    @property
    def aux_loss_weight(self) -> float:
        if self.n_routed_experts or self.use_expert_bias:  # a bias balances these routers, and not this loss
            return 0
        return 0.001 if self.model_type == "gpt_oss" else self.router_aux_loss_coef  # its own 0.9 would swamp the data


def router_aux_loss_coef(settings: Settings, adapted: Sequence[Projection], files: Mapping[str, bytes]) -> float:
    """The weight of the load-balancing loss. Also refuses what the `adapted` projections cannot do."""
    kinds = {layer.kind for layer in adapted}
    if settings.dropout and any(projection.is_parameter for projection in adapted):
        raise LtserveError("experts and routers take no dropout, as in PEFT; leave it out, or name target_modules")
    if settings.dropout and "latent" in kinds:
        raise LtserveError(
            "kv_b_proj takes no dropout, as keys are never expanded; leave it out, or name target_modules"
        )
    if "router" in kinds:
        return _given(settings.router_aux_loss_coef, read_model_config(files, _Mixture).aux_loss_weight)
    if settings.router_aux_loss_coef:
        raise LtserveError("router_aux_loss_coef needs a router among the target_modules")
    return 0


def resolve(
    settings: Settings,
    method: Method,
    seed: int,
    adapter: LoraConfig,
    *,
    examples: int,
    width: int,
    length: int,
    aux_loss_weight: float,
    full: bool = False,
    rewards: GrpoSettings | None = None,
) -> Recipe:
    if settings.beta is not None and method != "dpo":
        hint = "; its KL term is --kl-coef" * (method == "grpo")
        raise LtserveError(f"beta is a setting of DPO, and this job's method is {method}" + hint)
    if full and method != "supervised":
        raise LtserveError(f"--full is for supervised jobs, and this one's method is {method}; train an adapter")
    # Small sets need steps more than they need steady gradients. Past 8, a batch grows with the set's square root.
    batch = max(1, min(examples // 64, max(8, math.isqrt(examples) // 8), 64))
    batch = settings.batch_size or (min(examples, 8) if rewards else batch)
    if rewards and rewards.updates > batch:
        raise LtserveError(f"--updates {rewards.updates} is more than the {batch} prompts in a batch")
    per_epoch = math.ceil(examples / batch)
    epochs = settings.n_epochs or min(10, math.ceil(ENOUGH_STEPS / per_epoch))
    if (steps := epochs * per_epoch) > MAX_STEPS:
        raise LtserveError(f"the job would take {steps} steps, and the limit is {MAX_STEPS}; raise batch_size")
    optimizer, patience = settings.optimizer or "adamw", settings.early_stopping_patience or 0
    # A wider layer sums more of an update, and a larger batch has less noise in it.
    rate = _LEARNING_RATES["adamw" if optimizer == "muon" else optimizer, method]
    rate *= _MUON_FACTOR if optimizer == "muon" and not full else 1
    rate = rate * math.sqrt(1024 / max(width, 256)) * (batch / 8) ** 0.25
    rate *= _FULL_SHARE if full else 1
    every = settings.checkpoint_steps or (math.ceil(per_epoch / 4) if patience else per_epoch)
    if steps > every * MAX_CHECKPOINTS:
        raise LtserveError(f"checkpoint_steps {every} makes over {MAX_CHECKPOINTS} checkpoints in {steps} steps")
    return Recipe(
        method=method,
        seed=seed,
        n_epochs=epochs,
        batch_size=batch,
        learning_rate=settings.learning_rate or float(f"{rate:.2g}"),
        learning_rate_multiplier=settings.learning_rate_multiplier or 1.0,
        beta=settings.beta or 0.1,
        rank=adapter.r,
        alpha=float(adapter.lora_alpha),
        dropout=settings.dropout or 0.0,
        target_modules=adapter.target_modules or adapter.target_parameters or [],
        max_length=length,
        warmup_steps=_given(settings.warmup_steps, min(100, steps // 20)),
        schedule=settings.schedule or "linear",
        optimizer=optimizer,
        weight_decay=settings.weight_decay or 0.0,
        max_grad_norm=_given(settings.max_grad_norm, 1.0),
        checkpoint_steps=every,
        early_stopping_patience=patience,
        router_aux_loss_coef=aux_loss_weight,
        full=full,
        rewards=rewards,
    )


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """The rate of `step`, from 1 to `steps`. Neither the first nor the last is wasted on a rate of zero."""
    peak, warmup = recipe.learning_rate * recipe.learning_rate_multiplier, recipe.warmup_steps
    if step <= warmup:
        return peak * step / (warmup + 1)
    done = (step - 1 - warmup) / (steps - warmup)
    return peak * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[recipe.schedule]


def _given(value: T | None, default: T) -> T:
    return default if value is None else value
