"""A package's model as ordinary modules, on the very tensors that its graphs read."""

import contextlib
from operator import attrgetter

import torch

from ltserve.layers.weight import weights_of
from ltserve.models import program
from ltserve.models.language_model import LanguageModel, attention_layers
from ltserve.package.manifest import OWN
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.worker.graphs import Graphs
from ltserve.worker.steps import allocate_pages

TOLERANCE = 0.1  # of a row's norm: it looks for other values, not for other rounding


def build(package: Package, graphs: Graphs) -> LanguageModel:
    model = program.of_package(package).model.eval().requires_grad_(False)
    loaded = {spec.parts: (spec, data) for spec, data in zip(graphs.native.weights, graphs.weights, strict=True)}
    for weight in weights_of(model):
        weight.spec, weight.data = loaded.get(weight.spec.parts, (weight.spec, weight.data))
    for spec, data in loaded.values():
        if spec.layout == "plain":
            with contextlib.suppress(AttributeError):  # a constant within `forward`; `check` sees if it has changed
                attrgetter(spec.parts[0].name.removeprefix(OWN))(model).data = data
    for layer in attention_layers(model):
        layer.kv_dtype = package.manifest.kv_dtype
    return model


def check(model: LanguageModel, graphs: Graphs) -> None:
    ids, zeros = torch.arange(2, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    inputs, pages = (ids, ids, zeros, zeros[None]), allocate_pages(graphs.native, 1)
    served = graphs.head(graphs.stage(*inputs, pages))
    eager = model.head(model(*inputs, *graphs.no_adapters(len(ids)), *pages))
    if (eager - served).norm() > TOLERANCE * served.norm():
        raise LtserveError(
            "running model.py again gave another model than the one compiled; "
            "keep any tensor that it makes at random in a parameter or a buffer"
        )
