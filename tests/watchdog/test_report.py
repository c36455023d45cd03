"""Telling the rank that stalled from those that wait for it."""

import pytest

from accel_trainer.watchdog.peers import Status
from accel_trainer.watchdog.report import details, headline, stalled_ranks

ALL_REDUCE = '  File "/lib/torch/distributed/distributed_c10d.py", line 1 in all_reduce'
BACKWARD = '  File "/lib/torch/autograd/graph.py", line 1 in _engine_run_backward'
OWN_CODE = '  File "train.py", line 1 in forward\n  File "/lib/torch/nn/parallel/distributed.py", line 1 in forward'


def job(*ranks):
    """Each rank is (its stack, its position in the loop), "frozen", or None if it is silent."""
    statuses = {}
    for rank, given in enumerate(ranks):
        if given is not None:
            stack, position = ("", 0) if given == "frozen" else given
            fields = {"stack": stack, "loop_position": position, "is_frozen": given == "frozen"}
            statuses[rank] = Status(rank, activity="a training step", **fields)
    return statuses, len(ranks)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([(BACKWARD, 5), (OWN_CODE, 5), (ALL_REDUCE, 5)], [1]),
        ([(OWN_CODE, 5), "frozen", None], [1, 2]),
        ([(ALL_REDUCE, 4), (OWN_CODE, 5)], [1]),
        ([(OWN_CODE, 7), (OWN_CODE, 5)], [1]),  # on a GPU, the waiting rank blocks in its own code, further on
        ([(ALL_REDUCE, 6), (BACKWARD, 5)], [1]),
        ([(OWN_CODE, 5), (OWN_CODE, 5)], [0, 1]),
        ([(ALL_REDUCE, 5), (ALL_REDUCE, 5)], []),
        ([(BACKWARD, 5)], [0]),
    ],
)
def test_the_stalled_ranks(ranks, expected):
    assert stalled_ranks(*job(*ranks)) == expected


def test_a_large_job_has_a_short_report():
    ranks = [(ALL_REDUCE, 6)] * 512
    assert "all ranks are waiting in a collective" in headline(*job(*ranks))
    ranks[9] = OWN_CODE, 5
    assert headline(*job(*ranks)) == "rank 9 stalled in: a training step"
    text = details(*job(*ranks))
    assert "Ranks 0-8, 10-511, in" in text and text.count(ALL_REDUCE) == text.count(OWN_CODE) == 1
