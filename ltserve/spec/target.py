"""What a package's graphs are compiled for."""

from typing import Literal

from msgspec import Struct

from ltserve.spec.errors import LtserveError

Device = Literal["cpu", "cuda"]  # as in torch, "cuda" is AMD's GPUs too
DeviceChoice = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "bf16", "fp16", "tf32", "fp8"]  # of the operands of backward matmuls
INTERPRETER = "interpreter"
"""Stands in for a GPU under `TRITON_INTERPRET=1`: its kernels run on the CPU's tensors, very slowly."""

FEW_TOKENS = 64
"""Up to this many tokens a GPU step is memory-bound, and kernels split their reductions to occupy every SM."""

CUDA_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, FEW_TOKENS, 96, 128, 192, 256)
"""The step sizes that have a CUDA graph. Other small steps are padded, which does not change any token's result."""

_FP8_SINCE, _BF16_SINCE, _OLDEST = 89, 80, 75
_AMD = "gfx942"  # the only one for which the kernels have been compiled; it has bf16 and FP8


class Target(Struct, frozen=True):
    arch: str | None = None  # a GPU's, such as sm_90 or gfx942

    def __str__(self) -> str:
        article = "an" if str(self.arch).startswith("sm_") else "a"
        return {None: "the CPU", INTERPRETER: "Triton's interpreter"}.get(self.arch, f"{article} {self.arch} GPU")

    @property
    def device(self) -> Device:
        return "cuda" if self.arch else "cpu"

    @property
    def step_tokens(self) -> int:
        """The most tokens in a step. Matmuls are at full speed by then, and running streams wait for a whole step.

        A training microbatch holds this many beside its largest example. The interpreter needs only enough to exceed
        FEW_TOKENS.
        """
        return {None: 256, INTERPRETER: FEW_TOKENS + 8}.get(self.arch, 2048)

    @property
    def speculative_tokens(self) -> int:
        """The most tokens in a step that has draft tokens. Beyond this it is compute-bound, and they cannot pay."""
        return FEW_TOKENS if self.arch else 16

    def head_rows(self, vocab_size: int) -> int:
        """How many rows of logits are computed at a time. A GPU needs many to amortize reading the LM head."""
        return max(1, ((512 if self.arch else 12) << 20) // (4 * vocab_size))

    @property
    def has_bf16(self) -> bool:
        return self._since(_BF16_SINCE)

    @property
    def has_fp8(self) -> bool:
        return self._since(_FP8_SINCE)

    @property
    def lends_kv_blocks(self) -> bool:
        """Whether part of the KV pool can be freed for a job. A GPU does that through NVIDIA's driver."""
        return self.arch != _AMD

    @property
    def supported(self) -> bool:
        return self._since(_OLDEST)

    def check(self, formats: set[str], kv_dtype: str) -> None:
        if not self.supported:
            raise LtserveError(f"{self} is not supported; use sm_{_OLDEST} or later, {_AMD}, or --device cpu")
        asked = [f"{name} weights" for name in sorted(formats) if name.startswith("fp8")]
        if (asked := asked + ["an fp8 KV cache"] * (kv_dtype == "fp8")) and not self.has_fp8:
            raise LtserveError(
                f"{self} cannot run {' or '.join(asked)}: FP8 starts with sm_{_FP8_SINCE}; "
                "use bf16, f16, int8, nvfp4 or mxfp4 with --kv-dtype auto, or --device cpu"
            )

    def precision(self, asked: Precision) -> Precision:
        if asked != "auto" and not self.arch:
            raise LtserveError(f"--train-precision {asked} is for a GPU; the CPU trains in float32")
        if asked in ("bf16", "tf32") and not self.has_bf16:
            raise LtserveError(f"{self} has no {asked}, which starts with sm_{_BF16_SINCE}; use --train-precision fp16")
        if asked == "fp8" and (not self.has_fp8 or self.arch == _AMD):
            raise LtserveError(f"{self} cannot multiply in fp8, which needs sm_{_FP8_SINCE} or later; use another")
        return asked if asked != "auto" or not self.arch else "bf16" if self.has_bf16 else "fp16"

    def _since(self, capability: int) -> bool:
        """Whether it has what NVIDIA's GPUs have from this compute capability on."""
        if self.arch and self.arch.startswith("sm_"):
            return int(self.arch[3:]) >= capability
        return self.arch in (None, INTERPRETER, _AMD)


CPU = Target()
