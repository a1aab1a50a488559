import os
import subprocess
import sys

import pytest
import torch

from ltserve import parallel
from ltserve.training.distributed.world import interface_of
from tests.parallel import operations


@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_several_ranks_find_what_one_does(kernels, tmp_path, size):
    env, argv = os.environ | {"GLOO_SOCKET_IFNAME": interface_of("127.0.0.1")}, [sys.executable, operations.__file__]
    ranks = [subprocess.Popen([*argv, str(i), tmp_path / "store"], env=env | {"RANKS": str(size)}) for i in range(size)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("size", [1, 3, 4])
def test_zigzag_gives_each_rank_the_same_causal_work(size):
    shares = [parallel.zigzag(48, rank, size) for rank in range(size)]
    assert torch.cat(shares).sort().values.tolist() == list(range(48))
    assert len({int(share.sum()) for share in shares}) == 1
    with pytest.raises(ValueError, match="multiple"):
        parallel.zigzag(49, 0, size)
