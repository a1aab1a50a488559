"""These run on a GPU, or else under `TRITON_INTERPRET=1`, which Triton reads as it is imported: `make test-triton`."""

import pytest
import torch

from ltserve.host import accelerators
from ltserve.kernels import device
from ltserve.kernels.device import Device


@pytest.fixture(scope="session")
def target():
    return accelerators.choose("cuda", None)[0]


@pytest.fixture
def gpu(target):
    """Makes the GPU the current device for one test, and yields the torch device of its tensors."""
    torch.manual_seed(0)
    # This mode fills empty tensors with NaN or the largest integer, so a read of what no kernel has written shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with device.using(ours := Device.open(target)):
        yield ours.torch_device
    torch.use_deterministic_algorithms(False)
