"""Reading a package. Every member is checked against the manifest's checksum as it is read."""

import hashlib
import io
import os
import shlex
import zipfile
import zlib
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from ltserve.package import platforms
from ltserve.package.manifest import FORMAT, KERNELS, MANIFEST, NATIVE_VERSION, TEXT_FOLDER, Manifest, Native
from ltserve.spec.errors import LtserveError

MAX_MANIFEST_BYTES = 64 << 20  # a few hundred bytes a tensor

T = TypeVar("T")
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError, RuntimeError)


class _Version(msgspec.Struct):
    format: int


class Package:
    """Holds the file open, so that replacing it on disk disturbs neither a server nor a worker started later."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd, self.name = fd, name
        file = _SharedFile(fd)
        try:
            self._zip = zipfile.ZipFile(file)
        except _ZIP_FAULTS:
            if os.pread(fd, 4, 0) == b"PK\x03\x04":
                raise self._damaged("its index is missing, as when a copy is truncated") from None
            raise LtserveError(f"{name} is not a .pt2 package: it is no zip archive") from None
        # PyTorch keeps everything under one folder, whose name is arbitrary.
        self._members = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        if MANIFEST not in self._members:
            raise LtserveError(f"{name} is not an ltserve package: it has no {MANIFEST}; make one with lt-compile")
        if self.size(MANIFEST) > MAX_MANIFEST_BYTES:
            raise self._damaged(f"its manifest is over {MAX_MANIFEST_BYTES} bytes")
        text = self._unzip(MANIFEST)
        if (version := self._decode(text, _Version).format) != FORMAT:
            raise LtserveError(f"{name} has package format {version} and this release reads {FORMAT}; upgrade ltserve")
        self.manifest = self._decode(text, Manifest)
        self.digest = hashlib.sha256(text).hexdigest()
        if missing := self.manifest.checksums.keys() - self._members.keys():
            raise self._damaged(f"{min(missing)} is missing")

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            return cls(os.open(path, os.O_RDONLY), str(path))
        except OSError as error:
            raise LtserveError(f"cannot open {path}: {error.strerror}") from None

    def size(self, member: str) -> int:
        return self._members[member].file_size

    def members(self, folder: str) -> list[str]:
        return [member for member in self.manifest.checksums if member.startswith(folder)]

    def read(self, member: str) -> bytes:
        if member not in self.manifest.checksums:
            raise self._damaged(f"its manifest does not list {member}")
        data = self._unzip(member)
        if hashlib.sha256(data).hexdigest() != self.manifest.checksums[member]:
            raise self._damaged(f"{member} does not match its checksum")
        return data

    @property
    def model_digest(self) -> str:
        """The same for two compiles of one model with one release and the same options, on any machines."""
        manifest = self.manifest
        stored = sorted(
            item for item in manifest.checksums.items() if item[0].startswith("extra/") and item[0] != KERNELS
        )
        settings = manifest.release, manifest.native_version, manifest.layout, manifest.kv_dtype
        return hashlib.sha256(msgspec.json.encode((stored, settings))).hexdigest()

    def text_files(self) -> dict[str, bytes]:
        """The checkpoint's config, tokenizer and template."""
        return {member.removeprefix(TEXT_FOLDER): self.read(member) for member in self.members(TEXT_FOLDER)}

    def native(self) -> Native:
        """The compiled part, if this machine and this release can run it."""
        if self.manifest.native_version != NATIVE_VERSION:
            fault: str | None = f"it was compiled by ltserve {self.manifest.release}, whose kernels differ from ours"
        else:
            native = self._decode(bytes(self.manifest.native), Native)
            if not (fault := platforms.misfit(native.platform)):
                return native
        raise LtserveError(
            f"{self.name} cannot run here: {fault}; rebuild it with: lt-compile {shlex.quote(self.name)}"
        )

    def _unzip(self, member: str) -> bytes:
        try:
            return self._zip.read(self._members[member])
        except _ZIP_FAULTS as error:
            raise self._damaged(f"{member} cannot be read ({error})") from None

    def _decode(self, text: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=kind)
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"its manifest is invalid ({error})") from None

    def _damaged(self, fault: str) -> LtserveError:
        return LtserveError(f"{self.name} is damaged: {fault}; copy or compile it again")


class _SharedFile(io.FileIO):
    """Keeps its own position, since processes that inherit a descriptor share the system's."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        target = offset + (0, self._position, os.fstat(self.fileno()).st_size)[whence]
        if target < 0:
            raise OSError("seek before the start of the file")
        self._position = target
        return target

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, os.fstat(self.fileno()).st_size - self._position)
        data = os.pread(self.fileno(), left if size is None or size < 0 else min(size, left), self._position)
        self._position += len(data)
        return data
