"""PEFT's `adapter_config.json`: which projections it adapts, at what rank and scale, and what else it changes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

import msgspec
import regex
from msgspec import Meta, Struct

from ltserve.package.manifest import Projection
from ltserve.package.sources import ADAPTER, TEXT_MODELS
from ltserve.spec.errors import LtserveError

MATCH_SECONDS = 0.1  # for one of the config's regular expressions, on one name

# Names, hints, and settings that act only through another one, which is checked.
_HARMLESS = {
    "astra_config",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",  # PEFT ignores it on a linear layer
    "inference_mode",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "unsloth_fixed",
    "unsloth_version",
}
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", None],
    "bias": ["none"],
    # Other initializations, such as PiSSA and LoftQ, change the base's weights too.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"],
}
_NOT_LORA = "which is not plain LoRA and is not supported; merge this adapter into its base with PEFT, and serve that"
_REMEDIES = {
    "init_lora_weights": "so it belongs to base weights that this initialization changed; convert it with PEFT's "
    "save_pretrained(path_initial_model_for_weight_conversion=...), or merge it with PEFT and serve that"
}

Rank = Annotated[int, Meta(ge=1, le=10**6)]
Alpha = Annotated[int, Meta(ge=-(10**9), le=10**9)] | Annotated[float, Meta(ge=-1e9, le=1e9)]
Names = str | list[str]
TokenIds = list[Annotated[int, Meta(ge=0, lt=2**24)]]


class _ExpertLayout(Struct):
    lora_B_layout: str | None = None


class _ExpertLayouts(_ExpertLayout):
    lora_A_layout: Literal["grouped_by_expert"] = "grouped_by_expert"
    parameters: dict[str, _ExpertLayout] = {}


class Variant(Struct, frozen=True):
    """How an adapter differs from the plain LoRA that our jobs write."""

    use_dora: bool | None = False
    modules_to_save: list[str] | None = None
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None
    ensure_weight_tying: bool | None = False
    peft_version: str | None = None  # recorded since 0.18
    # Unsloth writes the rest.
    auto_mapping: dict[str, Any] | None = None
    unsloth_training_method: str | None = None
    lora_B_layout: str | None = None
    unsloth_fused_expert_lora: _ExpertLayouts | None = None

    @classmethod
    def decode(cls, data: bytes) -> Self:
        with _config_errors():
            return msgspec.json.decode(data.decode("utf-8-sig"), type=cls)

    @property
    def merge_only(self) -> str | None:
        """Names a setting that an adapter slot cannot apply, if there is one."""
        settings = "use_dora", "modules_to_save", "trainable_token_indices"
        return next((f"sets {name}" for name in settings if getattr(self, name)), None)

    @property
    def from_unsloth(self) -> bool:
        marks = (
            self.unsloth_training_method,
            self.unsloth_fused_expert_lora,
            (self.auto_mapping or {}).get("unsloth_fixed"),
        )
        return any(marks)

    def groups_by_expert(self, parameter: str) -> bool:
        """Whether each expert's columns of a stacked B are adjacent, as Unsloth used to train them.

        PEFT interleaves them. The shape is the same, so an adapter of Unsloth's that does not say is refused.
        """
        layouts = self.unsloth_fused_expert_lora or _ExpertLayouts()
        own = layouts.parameters.get(parameter.rpartition(".")[2], layouts)
        stated = {each.lora_B_layout for each in (own, layouts, self)} - {None}
        if not stated and self.from_unsloth:
            raise LtserveError(
                f"Unsloth saved this adapter without the order of its experts' columns, which it changed in "
                f'unsloth_zoo 2026.9.6; add "lora_B_layout": "grouped_by_expert" to {ADAPTER} if an earlier version '
                'trained it, or else "rank_major"'
            )
        if stated not in (set(), {"rank_major"}, {"grouped_by_expert"}):
            raise LtserveError(
                f"{ADAPTER} gives {parameter} the lora_B_layout {' and '.join(sorted(map(str, stated))):.80}; "
                "it must be either rank_major or grouped_by_expert"
            )
        return "grouped_by_expert" in stated


class LoraConfig(Struct, frozen=True):
    target_modules: Names | None
    r: Rank = 8
    lora_alpha: Alpha = 8
    lora_dropout: float = 0
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = {}
    alpha_pattern: dict[str, Alpha] | None = {}
    exclude_modules: Names | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: Names | None = None
    target_parameters: list[str] | None = None

    @classmethod
    def of(cls, targets: Sequence[str], projections: Sequence[Projection], rank: int, alpha: float) -> Self:
        """Makes a job's config. It has full names where PEFT could mistake short ones for experts' or a tower's."""
        if all(each.kind == "linear" and not each.name.startswith(TEXT_MODELS) for each in projections):
            return cls(list(targets), rank, alpha)
        chosen = [each for each in projections if is_named(each, targets)]
        modules = [each.name for each in chosen if not each.is_parameter]
        return cls(modules, rank, alpha, target_parameters=[each.name for each in chosen if each.is_parameter])

    @classmethod
    def decode(cls, data: bytes, *, experts_transposed: bool = False) -> Self:
        """`experts_transposed` says that transformers keeps the model's experts as `[inputs, outputs]`."""
        with _config_errors():
            fields = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
            known = {*_HARMLESS, *cls.__struct_fields__, *Variant.__struct_fields__}
            for name, value in ({"peft_type": None} | fields).items():
                if name not in known and value not in _ALLOWED.get(name, [None, False, [], {}]):
                    problem = _REMEDIES.get(name, _NOT_LORA)
                    raise LtserveError(f"{ADAPTER} sets {name:.60} to {value!r:.60}, {problem}")
            _check_experts_order(fields, experts_transposed, Variant.decode(data).from_unsloth)
            return msgspec.convert(fields, cls)

    def encode(self, base_name: str) -> bytes:
        fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_name}
        return msgspec.json.format(msgspec.json.encode(fields | msgspec.structs.asdict(self))) + b"\n"

    def restated(self, adapted: Sequence[Projection], ranks_and_scales: Mapping[str, tuple[int, float]]) -> Self:
        """Returns a config that lists exactly the `adapted` projections, and gives some a new rank and scale."""
        ranks = {name: rank for name, (rank, _) in ranks_and_scales.items()}
        alphas = {name: scale * self._divisor(rank) for name, (rank, scale) in ranks_and_scales.items()}
        return type(self)(
            [each.name for each in adapted if not each.is_parameter],
            self.r,
            self.lora_alpha,
            use_rslora=self.use_rslora,
            rank_pattern=ranks | (self.rank_pattern or {}) | ranks,  # the first pattern that matches wins
            alpha_pattern=alphas | (self.alpha_pattern or {}) | alphas,
            target_parameters=[each.name for each in adapted if each.is_parameter],
        )

    def targets(self, projection: Projection) -> bool:
        if projection.is_parameter:
            return _names(self.target_parameters or [], projection.name)
        return self.targets_module(projection.name)

    def targets_module(self, name: str) -> bool:
        if not self.target_modules or (self.exclude_modules and _names(self.exclude_modules, name)):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or _names(self.target_modules, name)
        return name in self.target_modules or (_names(self.target_modules, name) and self._in_layers(name))

    def rank(self, name: str) -> int:
        return int(_choose(self.rank_pattern, name, self.r))

    def scale(self, name: str) -> float:
        return _choose(self.alpha_pattern, name, self.lora_alpha) / self._divisor(self.rank(name))

    def _divisor(self, rank: int) -> float:
        return math.sqrt(rank) if self.use_rslora else rank

    def _in_layers(self, name: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or [r"[^.]*"]
        if layers is None or layers == []:
            return True
        for pattern in [lists] if isinstance(lists, str) else lists:
            if found := _match(rf"(?:.*?\.)??(?:{pattern})\.(?P<layer>\d+)\..*", name):
                return int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False


@contextmanager
def _config_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise LtserveError(f"{ADAPTER} is not valid: {error}") from None


def _check_experts_order(fields: dict[str, Any], transposed: bool, from_unsloth: bool) -> None:
    """Refuses experts' factors from an old PEFT, which transposed them. In a square matrix no shape would show it."""
    version = tuple(map(int, regex.findall(r"\d{1,9}", str(fields.get("peft_version")))[:3]))
    if transposed and version < (0, 19):  # these versions took every model's experts to be stored that way
        return
    if version and version < (0, 19, 1) and "_proj" in str(fields.get("target_parameters")):
        tool = "the Unsloth that trained it" if from_unsloth else "that version"  # PEFT would scramble Unsloth's
        raise LtserveError(
            f"PEFT {fields['peft_version']!s:.30} saved this adapter, and transposed its experts' factors; "
            f"merge it into its base with {tool}, or train it with 0.19.1 or later"
        )


def is_named(projection: Projection, targets: Sequence[str]) -> bool:
    return any(_names(list(targets), name) for name in (projection.name, projection.name.removesuffix(".weight")))


def _names(names: Names, name: str) -> bool:
    """Matches `name` against a regular expression, or against a list of names and dotted suffixes."""
    if isinstance(names, str):
        return _match(names, name) is not None
    parts = name.split(".")
    return not set(names).isdisjoint(".".join(parts[i:]) for i in range(len(parts)))


def _choose(patterns: dict[str, Any] | None, name: str, default: float) -> float:
    matches = (value for pattern, value in (patterns or {}).items() if _match(rf"(.*\.)?({pattern})", name))
    return float(next(matches, default))


def _match(pattern: str, name: str) -> regex.Match[str] | None:
    try:
        return regex.fullmatch(pattern, name, timeout=MATCH_SECONDS)
    except (regex.error, TimeoutError) as error:
        raise LtserveError(f"{ADAPTER} has the pattern {pattern!r:.100}, which cannot be matched: {error}") from None
