"""Who goes first: so that no huge prompt, greedy client or batch keeps the others waiting."""

from collections import Counter, deque
from collections.abc import Iterable

from ltserve.engine.sequence import Sequence

LEAST_BACKGROUND_TOKENS = 4
CALM_STEPS = 1000
"""Of background work alone, some seconds' worth. It then stops holding back for live requests."""


class AdmissionOrder:
    """Of sequences, given those that are running."""

    def __init__(self, running: list[Sequence]) -> None:
        self._running = running
        self._clients = Counter(each.request.client for each in running if not each.request.background)
        self._calls = Counter(each.call for each in running)

    def first(self, waiting: Iterable[Sequence]) -> Sequence | None:
        """Live before background, then whoever has the fewest running, then the oldest."""
        return min(waiting, key=self._rank, default=None)

    def rival(self, waiting: Sequence) -> Sequence | None:
        """The running one that should make room for it, if one should. The other never then wants the place back."""
        if waiting.request.background or not (last := max(reversed(self._running), key=self._rank, default=None)):
            return None
        if last.request.background or self._rank(last)[1] > self._rank(waiting)[1] + 1:
            return last
        own = (each for each in reversed(self._running) if each.request.client == waiting.request.client)
        last = max(own, key=self._rank, default=None)
        return last if last and self._calls[last.call] > self._calls[waiting.call] + 1 else None

    def _rank(self, sequence: Sequence) -> tuple[bool, int, int]:
        return sequence.request.background, self._clients[sequence.request.client], self._calls[sequence.call]


class TokenBudget:
    """Shares out each step's tokens.

    A live request waits for the steps in flight as it arrives. So background work puts into a step only half of what
    the shortest recent prompt took, and nothing beside a live prompt.
    """

    def __init__(self) -> None:
        self._prompts: deque[int] = deque(maxlen=8)
        self._calm = 0

    def admitted(self, sequence: Sequence) -> None:
        if not sequence.request.background and not sequence.generated:
            self._prompts.append(sequence.gap)
            self._calm = 0

    def of(self, ready: list[Sequence], budget: int, *, queued: bool) -> dict[Sequence, int]:
        """`ready` is oldest first. A step is `queued` if another is in flight."""
        live = _share([each for each in ready if not each.request.background], budget)
        if not (background := [each for each in ready if each.request.background]):
            return live
        wary = bool(self._prompts) and (bool(live) or self._calm < CALM_STEPS)
        if any(not each.generated and not each.draws_in_flight for each in live) or (wary and queued and not live):
            return live
        self._calm, left = 0 if live else self._calm + 1, budget - sum(live.values())
        return live | _share(
            background, min(left, max(LEAST_BACKGROUND_TOKENS, min(self._prompts) // 2)) if wary else left
        )


def _share(sequences: list[Sequence], budget: int) -> dict[Sequence, int]:
    """The shortest gap first, so streams keep their pace. But the oldest prompt gets half of what those leave."""
    oldest = next((each for each in sequences if each.gap > 1), None)
    kept = min(oldest.gap, max(0, budget - sum(each.gap == 1 for each in sequences) + 1) // 2) if oldest else 0
    portions = {}
    for sequence in sorted(sequences, key=lambda each: each.gap):
        kept *= sequence is not oldest
        if count := min(sequence.gap, budget - kept):
            portions[sequence], budget = count, budget - count
    return portions
