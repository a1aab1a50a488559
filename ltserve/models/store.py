from typing import Protocol

from torch import Tensor


class TensorStore(Protocol):
    """A source of a checkpoint's text files and tensors."""

    name: str
    files: dict[str, bytes]
    kv_dtype: str
    calibration: str | None

    @property
    def origin(self) -> str:
        """An identifier of the source, which changes whenever its contents do."""

    @property
    def weights_digest(self) -> str:
        """A digest of the tensors alone, before we quantize them. It ignores their source and their sharding."""

    def names(self) -> list[str]: ...

    def tensor(self, name: str) -> Tensor: ...

    def formats(self) -> dict[str, str]:
        """Returns the format of each matrix that is already quantized."""

    def matrix(self, name: str) -> dict[str, Tensor]:
        """Returns a quantized matrix's tensors, by suffix."""

    def check_unchanged(self) -> None:
        """Raises if the source has changed since `origin` was computed."""
