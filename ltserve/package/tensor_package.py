"""A tensor model's package: what PyTorch's own packager would write, with a manifest and the means to rebuild it."""

from pathlib import PurePosixPath

from msgspec import Struct

from ltserve.package import platforms
from ltserve.package.manifest import Platform
from ltserve.package.pt2 import Pt2
from ltserve.spec.call import Signature

TENSOR_FORMAT = 1
TENSOR_MANIFEST = "extra/tensor_model.json"
GRAPH_FOLDER = "data/aotinductor/model/"  # where PyTorch's loaders look

# Outside `extra/`, all of which those loaders read as text.
EXPORTED, TENSORS = "source/graph.json", "source/tensors.safetensors"
EXAMPLE = "example:"  # prefixes the stored name of an example input; other tensors keep their names in the graph


class TensorManifest(Struct, frozen=True):
    format: int
    release: str
    signature: Signature
    platform: Platform
    checksums: dict[str, str]


class TensorPackage:
    def __init__(self, pt2: Pt2) -> None:
        self._pt2, self.fd, self.name = pt2, pt2.fd, pt2.name
        self.manifest, self.digest = pt2.manifest(TENSOR_MANIFEST, TensorManifest, TENSOR_FORMAT)
        pt2.require(self.manifest.checksums)

    def read(self, member: str) -> bytes:
        return self._pt2.checked(member, self.manifest.checksums)

    def native(self) -> Signature:
        """Returns the compiled graph's signature. Raises if this machine cannot run it."""
        if reason := platforms.incompatibility(self.manifest.platform):
            raise self._pt2.incompatible(reason)
        return self.manifest.signature

    def graph_files(self) -> dict[str, bytes]:
        members = (member for member in self.manifest.checksums if member.startswith(GRAPH_FOLDER))
        return {PurePosixPath(member).name: self.read(member) for member in members}
