"""Keeps replicas of another job out of a quorum, before any of them exchanges state or gradients.

A replica's id has its job's identity and the time at which it began, so every member of a quorum can judge it alike.
"""

import time
from collections import Counter
from typing import Any

from ltserve.spec.errors import LtserveError

MAX_MIXED_QUORUMS = 10  # in a row


def replica_id(identity: str) -> str:
    return f"{identity}.{time.time_ns():020}.ltserve"  # torchft would read trailing digits as a rank


class Admission:
    """Stands in for torchft's client of the lighthouse, and returns only quorums in which all have the same job."""

    def __init__(self, client: Any, identity: str) -> None:
        self._client, self._identity, self.should_commit = client, identity, client.should_commit
        self.established = False  # once it has committed a step, it does not leave for a newcomer

    def _quorum(self, **request: Any) -> Any:
        strangers: set[str] = set()
        for count in range(MAX_MIXED_QUORUMS):
            ids = (quorum := self._client._quorum(**request)).replica_ids
            before, strangers = strangers, {each for each in ids if _job(each) != self._identity}
            if not strangers:
                return quorum
            # A stranger that has not left after one quorum is established, however few its job's replicas are.
            if not self.established and (strangers & before or leading_job(ids) != self._identity):
                break
            if 2 * count >= MAX_MIXED_QUORUMS and _job(min(ids, key=_began)) != self._identity:
                break  # both jobs are established, and the later gives way
        raise LtserveError(
            "the replicas at this lighthouse have another model, layout, template, data or settings; "
            "give this one the same, or a lighthouse of its own"
        )


def leading_job(ids: list[str]) -> str:
    """The identity that most replicas have. In a tie, it is that of the one that began first."""
    return Counter(map(_job, sorted(ids, key=_began))).most_common(1)[0][0]


def _began(replica: str) -> str:
    return replica.partition(".")[2]


def _job(replica: str) -> str:
    return replica.partition(".")[0]
