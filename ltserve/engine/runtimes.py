"""Starting the workers of each package."""

from collections.abc import Sequence

from msgspec.structs import replace

from ltserve.engine.batcher import Batcher
from ltserve.engine.engine import Engine
from ltserve.package.reader import AnyPackage, Package, language_model
from ltserve.spec.options import EngineOptions

Runtime = Engine | Batcher


def start(packages: Sequence[AnyPackage], options: EngineOptions) -> list[Runtime]:
    """The first language model has the adapters, the jobs, and the options that size it."""
    language = [each for each in packages if isinstance(each, Package) and each.manifest.kind == "language"]
    if options.cluster:
        language_model(packages[0], "serving on several hosts")
    first = replace(options, language_models=len(language))
    others = replace(
        first, memory=None, max_model_len=None, max_adapters=0, train_memory=0, host_memory=0, train_precision="auto"
    )
    return [
        Engine(package, first if package is language[0] else others)
        if isinstance(package, Package) and package in language
        else Batcher(package, options)
        for package in packages
    ]
