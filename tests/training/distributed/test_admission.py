"""Who leaves a quorum whose replicas have different jobs. An id is a job and the time at which its replica began."""

from types import SimpleNamespace

import pytest

from ltserve.spec.errors import LtserveError
from ltserve.training.distributed.admission import Admission


@pytest.mark.parametrize(
    ("quorums", "established", "stays"),
    [
        (["a.2 a.3 b.1", "a.2 a.3"], False, True),  # most have its job
        (["a.1 b.2 b.3"], False, False),
        (["a.1 b.2", "a.1"], False, True),  # in a tie, the first to begin
        (["a.2 b.1"], False, False),
        (["a.1 b.2 b.3", "a.1 b.2 b.3", "a.1"], True, True),
        (["a.2 a.3 b.1", "a.2 a.3 b.1"], False, False),  # the other side of that: b has not left, so it is established
        (["a.1 b.2 b.3"] * 6 + ["a.1"], True, True),  # both are established, and the later leaves
        (["a.2 a.3 b.1"] * 6, True, False),
        (["a.1 b.2"] * 10, True, False),  # no wait is endless
    ],
)
def test_a_replica_of_job_a(quorums, established, stays):
    answers = [SimpleNamespace(replica_ids=ids.split()) for ids in quorums]
    admission = Admission(SimpleNamespace(_quorum=iter(answers).__next__, should_commit=None), "a")
    admission.established = established
    if stays:
        assert admission._quorum() is answers[-1]
    else:
        with pytest.raises(LtserveError, match="another model"):
            admission._quorum()
