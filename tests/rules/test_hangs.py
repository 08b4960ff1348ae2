"""Verdicts on made-up ranks that stand still."""

import pytest

from smhook.reader.journal import Ending
from smhook.reader.stalls import Frame, Stall
from smhook.rules.builtin.stalls import StalledTrainingRule
from smhook.rules.failure import after_a_stall, failure_of
from smhook.rules.hangs import Hang

LIBRARY = Frame("torch/autograd/graph.py", 9, "run", False)
LOADING = {"step": 39, "stack": (Frame("data.py", 32, "read_shard", True),)}
WAITING = {"step": 40, "is_in_step": True, "waits": True, "phase": "backward"}
WAITING["stack"] = (LIBRARY, Frame("train.py", 37, "main", True))
BARRIER = {"step": 39, "waits": True, "stack": (LIBRARY, Frame("train.py", 50, "main", True))}


def hang(*ranks, **common):
    """None is a rank that has stored nothing."""
    common = {"since": 0, "usual": 0.1, "stored_after": 10, "timeout": 600, "trained": 40} | common
    described = ((rank, common | x) for rank, x in enumerate(ranks) if x is not None)
    return Hang([Stall(rank=rank, world_size=len(ranks), **x) for rank, x in described])


def severities(stalled, times, **options):
    found = [StalledTrainingRule().judge(stalled, seconds, **options) for seconds in times]
    return [x and x.severity for x in found]


def test_a_thousand_ranks_are_two_groups():
    finding = StalledTrainingRule().judge(hang(*[WAITING] * 700, LOADING, *[WAITING] * 299), 90)
    assert (finding.worker, finding.step) == ("worker_700", 40)
    assert finding.message.endswith(
        "The others wait for worker_700. worker_700 is in read_shard (data.py:32), and never began "
        "step 40. worker_0, worker_1, worker_2, worker_3 and 995 more wait in the backward pass, "
        "in main (train.py:37), during TRAIN step 40."
    )


@pytest.mark.parametrize(
    ("ranks", "awaited"),
    [
        ((WAITING, BARRIER), ["worker_1"]),
        ((WAITING, WAITING | {"phase": "forward"}, WAITING), ["worker_1"]),
        ((WAITING, None, WAITING), ["worker_1"]),
        ((WAITING, None, LOADING), ["worker_2"]),
        ((WAITING, WAITING), []),
        ((LOADING, LOADING), []),
    ],
    ids=["behind", "odd one out", "silent", "free before silent", "all wait", "none waits"],
)
def test_who_is_waited_for(ranks, awaited):
    assert hang(*ranks).awaited == awaited


@pytest.mark.parametrize(
    ("stalled", "expected"),
    [
        (hang(WAITING, LOADING), ["info", "warning", "warning", "warning"]),
        (hang(WAITING, LOADING, timeout=30), ["warning"] * 4),
        (hang(WAITING, LOADING, longest=100), ["info", "info", "warning", "warning"]),
        (hang(LOADING), ["info", "info", "warning", "warning"]),
        (hang(WAITING, LOADING | {"activity": "busy"}), [None, "info", "info", "warning"]),
        (hang(WAITING | {"activity": "busy"}, LOADING), ["info", "warning", "warning", "warning"]),
        (hang(WAITING, LOADING, usual=None, trained=0), [None, "info", "info", "warning"]),
        (hang(BARRIER, None), [None, "info", "info", "warning"]),
        (hang(WAITING, LOADING | {"activity": "paused"}), [None] * 4),
        (hang(BARRIER, LOADING, has_left_loop=True), [None, "info", "info", "info"]),
    ],
    ids=[
        *("hang", "short timeout", "usual pause", "alone", "work", "a wait that spins"),
        *("first step", "another rank evaluates", "debugger", "done training"),
    ],
)
def test_how_long_a_pause_may_last(stalled, expected):
    assert severities(stalled, [20, 90, 400, 2000]) == expected


def test_the_wait_counts_from_when_the_last_rank_stopped():
    assert severities(hang(WAITING, LOADING | {"since": 500}), [520, 590]) == ["info", "warning"]


def failure(detail, worker, stalled, ended):
    ending = Ending("signal" if detail == "SIGTERM" else "exception", detail)
    found = after_a_stall(failure_of(ending, worker), stalled, ended)
    return found.severity, found.worker, found.message.startswith("The job hung.")


def test_who_is_blamed_for_the_end():
    saving = hang(WAITING, LOADING | {"activity": "aside"})
    assert failure("Timed out", "worker_0", saving, 600) == ("error", "worker_1", True)
    assert failure("KeyError: 3", "worker_0", saving, 100) == ("error", "worker_0", False)
    assert failure("Timed out", "worker_1", saving, 100) == ("error", "worker_1", False)
    assert failure("SIGTERM", "worker_0", saving, 100) == ("info", "worker_0", False)
    assert failure("SIGTERM", "worker_0", hang(WAITING, LOADING), 100) == (
        "error",
        "worker_1",
        True,
    )
