"""Creates an `Engine` for each language model, and a `Batcher` for each model that answers in one pass."""

from collections.abc import Sequence

from msgspec.structs import replace

from ltserve.engine.batcher import Batcher
from ltserve.engine.engine import Engine
from ltserve.package.reader import AnyPackage, Package, language_model
from ltserve.spec.options import EngineOptions

Runtime = Engine | Batcher


def start(packages: Sequence[AnyPackage], options: EngineOptions, draft: Package | None = None) -> list[Runtime]:
    """Starts the workers. Adapters, jobs, the `draft` model and the memory options are the first language model's."""
    language = [package for package in packages if isinstance(package, Package) and package.manifest.kind == "language"]
    if options.cluster:
        language_model(packages[0], "serving on several hosts")
    first = replace(options, language_models=len(language))
    no_adapters = replace(first, max_adapters=0, train_memory=0, train_precision="auto")
    others = replace(no_adapters, memory=None, max_model_len=None, host_memory=0)
    return [
        (Engine(package, first, draft=draft) if package is language[0] else Engine(package, others))
        if isinstance(package, Package) and package in language
        else Batcher(package, options)
        for package in packages
    ]
