"""What spreading saves, as measured, and that the plan says so."""

import functools
import json

import pytest

from tests.harness import SMOL, run

pytestmark = pytest.mark.slow


@functools.cache
def profile(options):
    done = run("lt-profile", SMOL, "--measure", "--json", "--memory", "16GiB", *options.split())
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    return report["plan"], report["measured"]


def most(options, *purposes):
    """On any rank, as planned and as measured."""
    plan, measured = profile(options)
    assert plan["peak"] == pytest.approx(measured["peak"], rel=0.1)
    ranks = plan["processes"].values(), [process["held"] for process in measured["processes"].values()]
    planned, held = (max(sum(rank[purpose] for purpose in purposes) for rank in each) for each in ranks)
    assert planned == pytest.approx(held, rel=0.1)
    return held


def test_sharding_the_weights_halves_the_state():
    state, job = ("weights", "gradients", "optimizer"), "--full --train-tokens 256 --shard weights"
    assert most(f"{job} --dp 2", *state) <= 0.55 * most(f"{job} --dp 1", *state)


def test_a_ring_of_two_halves_the_activations():
    job = "--train-tokens 2048 --shard optimizer"
    assert most(f"{job} --cp 2", "activations") <= 0.6 * most(f"{job} --cp 1", "activations")
