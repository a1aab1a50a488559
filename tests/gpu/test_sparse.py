"""Block-sparse product = dense product, with gradients, on Triton's kernels."""

import pytest
import torch

from tests.kernels.sparse_matmuls import PRODUCTS, TRANSPOSES, check_product, ragged_mask


@pytest.mark.parametrize("name", PRODUCTS)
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
def test_products_and_gradients(gpu, name, blocking, dtype, transposes):
    check_product(name, ragged_mask(3, 4, blocking), blocking, 133, transposes, dtype, gpu)
