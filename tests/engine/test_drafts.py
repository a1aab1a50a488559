"""What is drafted, and when drafting is judged to pay."""

import random

import pytest

from ltserve.engine.drafts import Drafter
from ltserve.engine.lookup import Prediction
from ltserve.engine.step_costs import StepCosts
from ltserve.spec.request import Request, allows
from ltserve.spec.step import DraftResult
from tests.engine.test_scheduler import VOCAB, Bench, undisturbed


class Script:
    """A grammar that lists the tokens allowed at each position."""

    def __init__(self, *choices):
        self.masks = [sum(1 << token for token in tokens).to_bytes(16, "little") for tokens in choices]

    def allowed(self, propose):
        for count, mask in enumerate(self.masks[:-1], 1):
            if (token := propose(mask)) is None:
                return self.masks[:count]
            assert allows(mask, token)
        return self.masks


def draft(tokens, limit=6, **request):
    return Drafter(Request(tokens[:-1], 99, **request)).propose(tokens, limit).tokens


def test_a_longer_match_gives_a_longer_draft():
    drafts = [draft([*range(20), 99, *range(8 - matched, 8)]) for matched in (0, 1, 3, 8)]
    assert drafts == [[], [8], [8, 9, 10], [8, 9, 10, 11, 12, 13]]


def test_the_longest_match_beats_the_latest():
    assert draft([1, 2, 3, 4, 9, 3, 5, 1, 2, 3])[0] == 4


def test_forced_tokens_are_drafted_and_a_guess_that_the_grammar_forbids_is_not():
    anything, text = range(100), [*range(20), 99, *range(8)]
    assert draft([1, 2], guide=Script([50], [51], [52], anything, anything)) == [50, 51, 52]
    assert draft(text, guide=Script(anything, anything, range(40, 100), anything)) == [8, 9]
    assert draft([7, 6, 1], guide=Script([50], [5, 6, 7], [52], anything)) == [50, 6, 52]  # 6 was seen last


def test_nothing_is_drafted_from_a_stop_token_on():
    assert draft([*range(20), 99, *range(8)], stop_ids=frozenset([10])) == [8, 9]


def test_a_prediction_is_drafted_from_its_start_and_again_after_a_difference():
    request = Request([*range(200, 210)], 99, prediction=[*range(40)])
    assert Drafter(request).propose([*request.prompt, 0], 5).tokens == [1, 2, 3, 4, 5]
    assert Drafter(request).propose([*request.prompt, 0, 1, 2, 77, 78, 5, 6, 7], 2).tokens == [8, 9]


def test_a_prediction_that_repeats_itself_is_followed_in_order():
    line = list(range(12))
    predicted = [*line, 50, *line, 51, *line, 52]
    prediction = Prediction([99], predicted)
    prediction.advance(predicted)
    assert (prediction.accepted, prediction.rejected) == (len(predicted), 0)
    (other := Prediction([99], predicted)).advance([70, 71, 72])
    assert (other.accepted, other.rejected) == (0, len(predicted))


def test_a_long_match_beats_an_unsure_draft_model_and_a_sure_one_beats_a_short_match():
    def first(tokens, level):
        drafter = Drafter(Request(tokens[:-1], 99))
        drafter.propose(tokens, 4)
        drafter.add_model_draft(DraftResult([70], [level]))
        return drafter.propose(tokens, 4).tokens[0]

    assert (first([*range(20), *range(8)], 1), first([*range(20), 7], 4)) == (8, 70)


def test_a_source_that_keeps_missing_is_dropped():
    tokens = [*range(20), 99]
    drafter, drafts = Drafter(Request(tokens[:], 99)), []
    for i in range(8):
        drafts.append(drafter.propose(tokens := [*tokens, i], 4).tokens)
        drafter.propose(tokens := [*tokens, 100 + i], 4)
    assert (drafts[0], drafts[-1]) == ([1], [])


@pytest.mark.parametrize("slope", [0.01, 0.6])
def test_the_cost_of_a_token_is_learned_despite_noise_and_a_growing_context(slope):
    costs, rng = StepCosts(16), random.Random(0)
    for step in range(600):
        tokens, stall = rng.randint(1, 8), 5 if step % 50 == 0 else 1
        costs.record_step(
            "a", tokens, (0.01 + step / 1e4) * (1 + slope * (tokens - 1)) * rng.uniform(0.95, 1.05) * stall
        )
    assert costs.seconds(6) / costs.seconds(1) == pytest.approx(1 + 5 * slope, rel=0.15)
    assert costs.seconds(1) == pytest.approx(0.07, rel=0.15)


def seconds_a_token(slope, pass_seconds=None, streams=1):
    """Runs requests whose next token follows from the last four times in five. Without speculation it would be 1."""
    bench = Bench(2000, 100, 16, speculate=True, draft_model=pass_seconds is not None)
    bench.worker.step_seconds, bench.worker.pass_seconds = lambda tokens: 1 + slope * (tokens - 1), pass_seconds
    step, spent, bench.worker.overflows = bench.worker.step, [], False

    def timed():
        passes = max((request.limit for request in bench.worker.plans[0].drafts), default=1)
        spent.append((result := step()).seconds * passes)
        return result

    bench.worker.step = timed
    sequences = [bench.submit(Request([i % VOCAB], 300)) for i in range(streams)]
    bench.drain()
    for sequence in sequences:
        assert sequence.tokens[1:] == undisturbed(sequence.request)[0]
    return sum(spent) / 300 / (1 + slope * (streams - 1)), bench.worker.drafted


def test_drafts_are_used_where_tokens_are_cheap_and_not_where_they_cost_a_step_each():
    assert seconds_a_token(0.02)[0] < 0.5
    assert 1 <= seconds_a_token(1)[0] < 1.03


def test_a_large_batch_has_no_drafts():
    assert seconds_a_token(0.02, streams=9)[0] == pytest.approx(1)


def test_a_draft_model_is_used_only_if_it_is_cheap_enough():
    (cheap, used), (_, tried) = seconds_a_token(0.02, 0.01), seconds_a_token(0.02, 2)
    assert cheap < seconds_a_token(0.02)[0]
    assert tried <= 2 < 20 < used


def test_a_request_whose_draft_model_kills_workers_goes_on_without_it():
    bench, crashes = Bench(blocks=64, speculate=True, draft_model=True), 0
    sequence = bench.submit(Request([1], 30))
    while not sequence.done:
        while plan := bench.scheduler.plan():
            bench.worker.send(plan)
        if bench.worker.plans[0].drafts:
            assert not bench.scheduler.reset_after_crash()
            bench.worker, crashes = Bench().worker, crashes + 1
        else:
            bench.advance()
    assert (crashes, sequence.tokens[1:]) == (1, undisturbed(sequence.request)[0])
