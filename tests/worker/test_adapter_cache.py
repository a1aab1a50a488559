"""Each adapter of a step is whole in its slots, whatever came and went before."""

import random

import numpy as np
import pytest

from ltserve.layers.slots import LoraSlots, shard_factors
from ltserve.package.adapter import AdapterFiles
from ltserve.package.reader import Package
from ltserve.profiling.shape import adapter_floats
from ltserve.spec.request import Adapter
from ltserve.worker.adapters import AdapterCache
from tests.adapters import make_adapter


@pytest.mark.parametrize("host_slots", [0, 2])
def test_adapters_of_several_sizes_never_overlap(tiny_package, tiny_folder, tmp_path, host_slots):
    native, ranks, expected = Package.open(tiny_package).native(), {}, {}
    projections = native.ranks[0].projections
    for seed, rank in enumerate([1, 1, 1, 1, 1, 2, 2, 3, 5]):
        files = AdapterFiles.read(make_adapter(tiny_folder, tmp_path / str(seed), seed, r=rank))
        ranks[adapter := Adapter(files.digest, str(tmp_path / str(seed)))] = rank
        expected[adapter] = shard_factors(projections, files.decode(native.projections).factors)
    cache, rng = AdapterCache(native, 0, 5, host_slots, adapter_floats(projections, 1)), random.Random(0)
    for _ in range(200):
        step = rng.sample(list(ranks), rng.randint(1, 5))
        while sum(map(ranks.get, step)) > 5:
            step.pop()
        for adapter, slot in cache.admit(step).items():
            assert cache.slots.host_entries[slot, :, 1].max() == ranks[adapter]
            for name, pair in LoraSlots.view(cache.slots.factors[slot:].view(-1), expected[adapter]).items():
                assert np.array_equal(pair.a, expected[adapter][name].a)
                assert np.array_equal(pair.b, expected[adapter][name].b)
    assert bool(cache.loads["host"]) == bool(host_slots)
