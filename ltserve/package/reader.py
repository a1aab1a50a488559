"""Reading a package. Every member is checked against the manifest's checksum as it is read."""

import hashlib
from pathlib import Path
from typing import Self

import msgspec

from ltserve.package import platforms
from ltserve.package.manifest import (
    FORMAT,
    KERNELS,
    MANIFEST,
    NATIVE_VERSION,
    TEXT_FOLDER,
    Manifest,
    NativeCode,
    kind_with_article,
)
from ltserve.package.pt2 import Pt2
from ltserve.package.stock import StockPackage
from ltserve.package.tensor_package import TENSOR_MANIFEST, TensorPackage
from ltserve.spec.errors import LtserveError
from ltserve.spec.step import PackageHandle


class Package:
    """The package of a language model or an encoder."""

    def __init__(self, pt2: Pt2) -> None:
        self._pt2, self.fd, self.name = pt2, pt2.fd, pt2.name
        self.manifest, self.digest = pt2.manifest(MANIFEST, Manifest, FORMAT)
        pt2.require(self.manifest.checksums)

    @classmethod
    def open(cls, path: Path) -> Self:
        if MANIFEST not in (pt2 := Pt2.open(path)).index:
            raise LtserveError(f"{path} is not an ltserve package of a language model")
        return cls(pt2)

    def size(self, member: str) -> int:
        return self._pt2.index[member].file_size

    def members(self, folder: str) -> list[str]:
        return [member for member in self.manifest.checksums if member.startswith(folder)]

    def read(self, member: str) -> bytes:
        return self._pt2.checked(member, self.manifest.checksums)

    @property
    def model_digest(self) -> str:
        """A digest that is equal for two compiles of a model with the same release and options, on any machines."""
        manifest = self.manifest
        stored = sorted((member, manifest.checksums[member]) for member in self.members("extra/") if member != KERNELS)
        settings = manifest.release, manifest.native_version, manifest.layout, manifest.kv_dtype, manifest.target
        return hashlib.sha256(msgspec.json.encode((stored, settings))).hexdigest()

    def text_files(self) -> dict[str, bytes]:
        """Returns the checkpoint's config, tokenizer and template files."""
        return {member.removeprefix(TEXT_FOLDER): self.read(member) for member in self.members(TEXT_FOLDER)}

    def native(self) -> NativeCode:
        """Describes the compiled code. Raises if this machine or this release cannot run it."""
        if self.manifest.native_version != NATIVE_VERSION:
            raise self._pt2.incompatible(f"it was compiled by ltserve {self.manifest.release}, whose kernels differ")
        native = self._pt2.decode(bytes(self.manifest.native), NativeCode)
        if reason := platforms.incompatibility(native.platform):
            raise self._pt2.incompatible(reason)
        return native


AnyPackage = Package | TensorPackage | StockPackage


def package_in(pt2: Pt2) -> AnyPackage:
    if MANIFEST in pt2.index:
        return Package(pt2)
    return TensorPackage(pt2) if TENSOR_MANIFEST in pt2.index else StockPackage(pt2)


def handle(package: AnyPackage) -> PackageHandle:
    return PackageHandle(package.fd, package.name, package.digest)


def reopen(inherited: PackageHandle) -> AnyPackage:
    if (package := package_in(Pt2(inherited.fd, inherited.name))).digest != inherited.digest:
        raise LtserveError(f"{package.name} was overwritten in place while in use; replace a package by renaming")
    return package


def open_any(path: Path) -> AnyPackage:
    return package_in(Pt2.open(path))


def language_model(package: AnyPackage, purpose: str) -> Package:
    if not isinstance(package, Package) or package.manifest.kind != "language":
        kind = kind_with_article(package.manifest.kind) if isinstance(package, Package) else "a tensor model"
        raise LtserveError(f"{purpose} needs a language model, and {package.name} holds {kind}")
    return package
