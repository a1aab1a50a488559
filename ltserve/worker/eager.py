"""Builds a package's model as eager PyTorch modules for training. They share the compiled graphs' weights."""

import contextlib
from operator import attrgetter

import torch

from ltserve.layers.weight import weights_of
from ltserve.models import program, sharding
from ltserve.models.language_model import LanguageModel
from ltserve.models.vision.text_model import accept_images
from ltserve.package.manifest import OWN
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import Pages

TOLERANCE = 0.1  # relative to the output's norm: it is meant to catch different weights, not rounding


def build(package: Package, graphs: Graphs, rank: int) -> LanguageModel:
    whole, manifest = program.from_package(package).model.eval().requires_grad_(False), package.manifest
    if graphs.native.tower:
        accept_images(whole, graphs.native.tower.shape)
    loaded = dict(zip(graphs.rank.weights, graphs.weights, strict=True))
    for spec, data in loaded.items():
        if spec.layout == "plain":
            with contextlib.suppress(AttributeError):  # a constant inside `forward`; `check` notices if it differs
                attrgetter(spec.parts[0].name.removeprefix(OWN))(whole).data = data
    whole.set_kv_dtype(manifest.kv_dtype)
    model = sharding.shard_for_rank(whole, manifest.layout, rank)
    for weight in weights_of(model):
        weight.data = loaded.get(weight.spec, weight.data)
    return model


def check(model: LanguageModel, graphs: Graphs) -> None:
    ids = torch.arange(2, dtype=torch.int32, device=graphs.device.torch_device)
    first = ids if model.first else torch.randn(2, graphs.rank.input_width, generator=torch.Generator().manual_seed(0))
    inputs = first.to(ids.device), ids, ids * 0, graphs.same_tables(ids[None] * 0, ids)
    pages = Pages(graphs.rank.cache, 1).tensors
    served = graphs.forward(*inputs, pages)
    served = graphs.head(served) if model.last else served
    eager = model.head(model(*inputs, *graphs.no_adapters(len(ids)), *pages))
    if float((eager - served).norm()) > TOLERANCE * float(served.norm()):
        raise LtserveError(
            "running model.py again gave another model than the one compiled; "
            "keep any tensor that it makes at random in a parameter or a buffer"
        )
