import pytest
import torch

from ltserve.package import platforms

_NEEDS = {"portable": set(), "avx2": {"avx2", "fma"}, "avx512": {"avx512f", "avx512bw", "avx512vl", "avx512dq"}}
_NEEDS["avx512_vnni"] = _NEEDS["avx512"] | {"avx512_vnni"}
_NEEDS["avx512_bf16"] = _NEEDS["avx512_vnni"] | {"avx512_bf16"}
_NEEDS["neon"] = {"asimddp"}
RUNNABLE = [name for name, features in _NEEDS.items() if features <= platforms.cpu_features()]


@pytest.fixture(params=RUNNABLE, autouse=True)
def variant(request, kernels):
    """Runs every test in this folder on each instruction-set variant that the CPU supports."""
    kernels.configure(request.param, 2)
    torch.manual_seed(0)
    yield request.param
    kernels.configure(RUNNABLE[-1], 2)
