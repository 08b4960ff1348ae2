"""Timing a job with and without something, on a machine whose speed drifts.

Two processes run the job on one core, and hand the core to each other every few steps. So both
meet the same machine. They swap roles from one repeat to the next, as no two processes are alike.
"""

import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

_PATIENCE_SECS = 300


class Times(NamedTuple):
    wall: float
    #: Of all threads. A writer that works out of turn shows only here.
    cpu: float


class Turns:
    """One process's side. The job calls `each_step`, as often in one role as in the other."""

    def __init__(self, other: Connection, steps_in_a_turn: int) -> None:
        self._other, self._steps_in_a_turn = other, steps_in_a_turn
        self.start()

    def start(self) -> None:
        """Count from here. A job may call it, to leave its set-up out."""
        self._steps, self._waited = 0, 0.0
        self._began = Times(time.perf_counter(), time.process_time())

    def each_step(self) -> None:
        self._steps += 1
        if self._steps % self._steps_in_a_turn == 0:
            self.hand_over()

    def hand_over(self) -> None:
        began = time.perf_counter()
        self._other.send(None)
        self.wait()
        self._waited += time.perf_counter() - began

    def wait(self) -> None:
        if not self._other.poll(_PATIENCE_SECS):
            raise TimeoutError("the other process has stopped")
        if failure := self._other.recv():
            raise RuntimeError(f"the other process failed:\n{failure}")

    def per_step(self) -> Times:
        wall = time.perf_counter() - self._began.wall - self._waited
        return Times(wall / self._steps, (time.process_time() - self._began.cpu) / self._steps)


#: Sets up, and gives the job. That is told whether to run with the thing that is measured.
Prepare = Callable[[], AbstractContextManager[Callable[[Turns, bool], object]]]


class Cost(NamedTuple):
    """Medians for a step: its seconds without, the seconds added, and those as a share."""

    plain: float
    added: Times
    share: Times


def two_processes() -> Executor:
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def compare(pool: Executor, prepare: Prepare, repeats: int, steps_in_a_turn: int) -> Cost:
    ends = multiprocessing.Pipe()
    sides = [
        pool.submit(_run_side, side, ends[side], prepare, repeats, steps_in_a_turn)
        for side in range(2)
    ]
    pairs = [
        (times[number % 2], times[1 - number % 2])
        for number, times in enumerate(zip(*(side.result() for side in sides), strict=True))
    ]
    return Cost(
        statistics.median(off.wall for _, off in pairs),
        _medians([(on.wall - off.wall, on.cpu - off.cpu) for on, off in pairs]),
        _medians([(on.wall / off.wall - 1, on.cpu / off.cpu - 1) for on, off in pairs]),
    )


def _medians(rows: Sequence[tuple[float, float]]) -> Times:
    return Times(*map(statistics.median, zip(*rows, strict=True)))


def _run_side(
    side: int, other: Connection, prepare: Prepare, repeats: int, steps_in_a_turn: int
) -> list[Times]:
    turns, times = Turns(other, steps_in_a_turn), []
    with _telling_of_failure(other), prepare() as job, _on_one_core():
        # The first waits until the second is prepared, and the second for its first turn.
        turns.hand_over() if side else turns.wait()
        for number in range(repeats):
            turns.start()
            job(turns, number % 2 == side)
            times.append(turns.per_step())
            turns.hand_over()
        other.send(None)
    return times


@contextmanager
def _telling_of_failure(other: Connection) -> Iterator[None]:
    try:
        yield
    except Exception:
        other.send(traceback.format_exc())
        raise


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Cores differ in speed too. Threads that are started meanwhile inherit the choice."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores, threads = os.sched_getaffinity(0), [int(x) for x in os.listdir("/proc/self/task")]
    for thread in threads:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
