"""Ranks as threads, which a barrier keeps in step as a collective would."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import smhook
from smhook.job import stopping

RANKS, STEPS = 3, 60


def run_group(out_dir, reasons, asking=range(RANKS)):
    """For each rank, the step before which it stopped and why. `reasons` are by rank and step."""
    barrier = threading.Barrier(RANKS, timeout=120)

    def run(rank):
        with smhook.BaseHook(out_dir, rank=rank, world_size=RANKS, on_finding="stop") as hook:
            recorder = hook.recorder
            if rank not in asking:
                recorder.listeners.remove([recorder.listeners.find(stopping.Stopping)])
            for step in range(STEPS):
                if recorder.stop_reason is not None:
                    return step, recorder.stop_reason
                recorder.begin_step(smhook.modes.TRAIN)
                barrier.wait()
                recorder.end_step()
                if (rank, step) in reasons:
                    recorder.request_stop(reasons[rank, step])
        return None

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(run, range(RANKS)))


@pytest.fixture(autouse=True)
def patience_for_a_loaded_machine(monkeypatch):
    monkeypatch.setattr(stopping, "PATIENCE_SECS", 120)


def test_any_ranks_reason_stops_all_and_a_later_launch_ignores_it(out_dir):
    assert run_group(out_dir, {(2, 4): "a NaN"}) == [(6, "a NaN")] * RANKS
    assert run_group(out_dir, {}) == [None] * RANKS


def test_of_two_reasons_all_take_the_same(out_dir):
    assert len(set(run_group(out_dir, {(0, 4): "one", (1, 4): "other"})) - {None}) == 1


def test_on_an_object_store_they_look_less_often():
    assert run_group(f"memory://{uuid.uuid4()}", {(1, 4): "a NaN"}) == [(25, "a NaN")] * RANKS


def test_nobody_stops_unless_all_can(out_dir, monkeypatch):
    monkeypatch.setattr(stopping, "PATIENCE_SECS", 0.1)
    assert run_group(out_dir, {(0, 4): "a NaN"}, asking=[0, 1]) == [None] * RANKS
