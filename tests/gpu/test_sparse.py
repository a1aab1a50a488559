"""Block-sparse matmul = dense matmul, with gradients, on Triton's kernels."""

import pytest
import torch

from tests.kernels.sparse_matmuls import MATMULS, TRANSPOSES, check_matmul, ragged_mask


@pytest.mark.parametrize("name", MATMULS)
@pytest.mark.parametrize(
    ("blocking", "dtype", "transposes"),
    [
        (16, torch.float16, (False, True)),
        (64, torch.float32, (True, False)),
        *(
            pytest.param(blocking, dtype, transposes, marks=pytest.mark.slow)
            for blocking, dtype in [
                (16, torch.float32),
                (32, torch.float16),
                (64, torch.bfloat16),
                (128, torch.float16),
            ]
            for transposes in TRANSPOSES
        ),
    ],
)
def test_matmuls_and_gradients(gpu, name, blocking, dtype, transposes):
    check_matmul(name, ragged_mask(3, 4, blocking), blocking, 133, transposes, dtype, gpu)
