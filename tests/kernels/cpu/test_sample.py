import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ltserve.kernels import reference

SETTINGS = [(1.0, 0, 1.0, 0.0), (0.5, 7, 1.0, 0.0), (1.5, 0, 0.6, 0.0), (1.0, 0, 1.0, 0.1), (2.0, 40, 0.8, 0.3)]


@pytest.mark.parametrize("vocab", [1, 13, 49153])
def test_log_softmax(kernels, vocab):
    logits = torch.randn(3, vocab) * 8
    actual = kernels.log_softmax(logits)
    torch.testing.assert_close(actual.double(), logits.double().log_softmax(-1), rtol=2e-7, atol=1e-6)
    assert torch.equal(kernels.log_softmax(logits[2:]), actual[2:])


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_reference_filters_as_transformers_does(settings):
    temperature, top_k, top_p, min_p = settings
    logits = scores = torch.randn(1, 700, dtype=torch.float64) * 3
    warpers = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 700), TopPLogitsWarper(top_p)
    for warper in (*warpers, MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    torch.testing.assert_close(reference.token_probabilities(logits[0], *settings), scores[0].softmax(-1))


@pytest.mark.parametrize("settings", SETTINGS)
def test_draws_follow_the_distribution(kernels, settings):
    logits, draws = torch.randn(701) * 3, 5000
    rows = [value for key in torch.randint(2**53, (draws,)).tolist() for value in (*settings, key)]
    counts = torch.tensor(kernels.sample(logits.repeat(draws, 1), rows)).bincount(minlength=701)
    expected = reference.token_probabilities(logits.double(), *settings)
    assert counts[expected == 0].sum() == 0
    order = expected.argsort()  # so that a bias against rare tokens adds up
    assert (counts / draws - expected)[order].cumsum(0).abs().max() < 1.95 / draws**0.5  # Kolmogorov's bound at 0.1%


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_largest_logit_with_gumbel_noise_is_taken(kernels, settings):
    logits, keys = torch.randn(9001) * 2, torch.randint(2**53, (50,)).tolist()
    logprobs = reference.token_probabilities(logits.double(), *settings).log()
    expected = [int((logprobs + reference.gumbel_noise(key, 9001)).argmax()) for key in keys]
    assert kernels.sample(logits.repeat(50, 1), [value for key in keys for value in (*settings, key)]) == expected


def test_the_noise_is_independent_between_tokens():
    uniform = (-(-reference.gumbel_noise(2**52 + 12345, 1 << 18)).exp()).exp()
    for distance in 1, 2, 16, 256, 65536:
        pairs = torch.stack([uniform[:-distance], uniform[distance:]])
        assert pairs.corrcoef()[0, 1].abs() < 4 / pairs.shape[1] ** 0.5


@pytest.mark.parametrize("settings", [(0, 0, 1, 0), (1e-40, 0, 1, 0), (1, 1, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)])
@pytest.mark.parametrize("key", [0, 2**53 - 1])
def test_extreme_settings_are_greedy(kernels, settings, key):
    logits = torch.randn(4, 1000)
    assert kernels.sample(logits, [*settings, key] * 4) == logits.argmax(-1).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_row_fails_alone(kernels, temperature):
    logits = torch.full((5, 300), -torch.inf)
    logits[:4, 17] = 0
    logits[1, 299], logits[2, 0] = torch.nan, torch.inf
    assert kernels.sample(logits, [temperature, 0, 1, 0, 5] * 5) == [17, -1, -1, 17, -1]


def test_greedy_takes_the_first_of_a_tie(kernels):
    logits = torch.zeros(1, 1000)
    logits[0, [300, 301, 900]] = 1
    assert kernels.sample(logits, [0, 0, 1, 0, 0]) == [300]
