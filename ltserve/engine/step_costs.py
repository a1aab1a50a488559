"""Measures what one more token adds to a decoding step, and what a pass of the draft model costs."""

import math

PRIOR_SLOPE = 0.1  # until it is measured, each token adds this share of a one-token step
PRIOR_SECONDS = 0.05
OUTLIER = 1.5  # the most that a step counts as differing from what was expected; another process may have had the core
LEAST_RATE = 0.05  # of learning, which follows a change within some twenty steps
DRIFT = 0.002  # at each step, towards the prior: a size that once looked too costly is tried again in time


class StepCosts:
    """A step's time also depends on its contexts and on the machine's load. Consecutive steps of the same sequences
    share those, so only the ratio of their times is learned from.
    """

    def __init__(self, most_tokens: int) -> None:
        # Entry n is what a step of n tokens gains with one more, as a share of a one-token step.
        self._slopes = [1.0] + [PRIOR_SLOPE] * most_tokens
        self._trials = [0] * len(self._slopes)
        self._previous: tuple[object, int, float] | None = None
        self._unit = PRIOR_SECONDS  # a one-token step, lately
        self._measured = False
        self.draft_seconds = 0.0  # of a pass; zero until it is measured, so that the draft model gets a trial

    def seconds(self, tokens: int) -> float:
        return self._unit * sum(self._slopes[:tokens])

    def marginal_seconds(self, tokens: int) -> float:
        """What one more token adds to a step of so many."""
        return self._unit * self._slopes[tokens]

    def record_step(self, batch: object, tokens: int, seconds: float) -> None:
        """`batch` identifies the step's sequences."""
        if tokens >= len(self._slopes) or seconds <= 0:
            self._previous = None
            return
        previous, self._previous = self._previous, (batch, tokens, seconds)
        if previous and previous[0] == batch and previous[1] != tokens:
            (few, short), (many, long) = sorted([previous[1:], (tokens, seconds)])
            self._learn(few, many, long / short)
        self._slopes[1:] = (slope + DRIFT * (PRIOR_SLOPE - slope) for slope in self._slopes[1:])
        ratio = seconds / self.seconds(tokens)
        self._unit *= math.sqrt(_bounded(ratio)) if self._measured else ratio
        self._measured = True
        self.draft_seconds *= 1 - DRIFT

    def _learn(self, few: int, many: int, ratio: float) -> None:
        """Takes in that a step of `many` tokens took `ratio` times as long as one of `few`."""
        expected = sum(self._slopes[:many])
        error = expected * (_bounded(ratio * sum(self._slopes[:few]) / expected) - 1) / (many - few)
        for n in range(few, len(self._slopes)):
            if n < many:
                self._trials[n] += 1
                self._slopes[n] = max(0, self._slopes[n] + error * max(LEAST_RATE, 1 / (1 + self._trials[n])))
            elif not self._trials[n]:  # once a step is compute-bound, larger ones are too
                self._slopes[n] = max(PRIOR_SLOPE, self._slopes[n - 1])

    def record_draft(self, seconds: float) -> None:
        before = self.draft_seconds or seconds
        self.draft_seconds = before * math.sqrt(_bounded(seconds / before))


def _bounded(ratio: float) -> float:
    return max(1 / OUTLIER, min(OUTLIER, ratio))
