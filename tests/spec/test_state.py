import pytest

from ltserve.spec.state import CacheLayout, StateSpec, assign_groups


@pytest.mark.parametrize(
    ("windows", "group_windows", "tensors"),
    [
        ([0] * 30, [0], 30),
        ([4096] * 32, [4096], 32),
        ([512] * 5 + [0], [0, *[512] * 5], 1),
        (([512] * 5 + [0]) * 4 + [512] * 2, [0, *[512] * 6], 4),  # Gemma 3 1B
        ([128, 0] * 12, [0, 128], 12),
        ([], [0], 0),
    ],
)
def test_layers_share_page_tensors_only_across_groups(windows, group_windows, tensors):
    groups, found = assign_groups(windows)
    assert (found, [found[group] for group in groups]) == (group_windows, windows)
    layout = CacheLayout([StateSpec("float16", (2, 8), window) for window in windows], groups)
    assert len(set(zip(groups, layout.tensor_of_layer, strict=True))) == len(windows)
    assert layout.block_bytes == 32 * tensors


def test_layers_with_other_pages_share_no_tensor():
    layout = CacheLayout(
        [StateSpec("float16", (4,)), StateSpec("float16", (8,), 9), StateSpec("float16", (4,), 9)], [0, 1, 1]
    )
    assert (layout.tensor_of_layer, layout.block_bytes) == ([0, 1, 0], 24)
