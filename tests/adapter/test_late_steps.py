"""A device that is some steps behind the host, as a GPU or JAX is."""

import numpy as np
import pytest

import smhook
from smhook.adapter import Kind, NumpyBackend, Signals
from smhook.capture.commits import MOST_LATE_STEPS

TRAIN = smhook.modes.TRAIN


class Device(NumpyBackend):
    """Work that is queued is done only by `advance`, or by waiting for it."""

    def __init__(self):
        self.queued = self.done = self.waits = 0

    def advance(self):
        self.done = self.queued

    def snapshot(self, tensors, allocate):
        self.queued += 1
        return [(self.queued, each) for each in super().snapshot(tensors, allocate)]

    def reduce(self, tensors, columns):
        self.queued += 1
        return self.queued, super().reduce(tensors, columns)

    def is_ready(self, pending):
        return all(number <= self.done for number, _ in pending)

    def fetch(self, pending):
        self.waits += not self.is_ready(pending)
        self.done = max([self.done, *(number for number, _ in pending)])
        return [values for _, values in pending]


class Hook(smhook.BaseHook):
    def _backend(self):
        return Device()

    def train(self, losses):
        for loss in losses:
            step = self.recorder.begin_step(TRAIN)
            if loss is not None:
                self.record_loss(np.float32(loss))
                step.capture([self.recorder.declare("w", Kind.WEIGHT)], [np.full(1000, loss, "f")])
            else:
                self.save_scalar("host", 1)
            self.recorder.end_step()
        return self.recorder.backend


def seeing(seen):
    class Seen(smhook.Rule):
        def observe(self, step):
            seen.append(step.global_step)

    return [Seen]


def test_steps_end_without_a_wait_and_are_committed_in_order(out_dir):
    seen = []
    with Hook(out_dir, strict=True, rules=seeing(seen)) as hook:
        device = hook.train([5, None, 3])
        assert (seen, device.waits) == ([], 0)
        device.advance()
        hook.train([2])
        assert (seen, device.waits) == ([0, 1, 2], 0)
    trial = smhook.create_trial(out_dir)
    assert seen == [step.global_step for step in trial.iter_steps()] == [0, 1, 2, 3]
    assert trial.tensor("loss").values() == {0: 5, 2: 3, 3: 2}
    assert trial.tensor("w").reduction_value(2, "max") == 3
    times = [step.wall_time for step in trial.iter_steps()]
    assert times == sorted(times)


def test_a_value_saved_after_a_late_step_joins_it_and_flush_stores_both(out_dir):
    with Hook(out_dir, strict=True) as hook:
        hook.train([5, 4])
        hook.save_scalar("score", 7)
        assert hook.flush()
        trial = smhook.create_trial(out_dir)
        assert (trial.steps(), trial.tensor("scalar/score").values()) == ([0, 1], {1: 7})
        hook.train([3])
    assert smhook.create_trial(out_dir).tensor("loss").values() == {0: 5, 1: 4, 2: 3}


def test_the_timer_stores_only_what_has_arrived_and_claims_no_more(out_dir):
    with Hook(out_dir, strict=True) as hook:
        hook.train([5]).advance()
        hook.recorder.commit_finished(older_than=1e-9)
        device = hook.train([4])
        hook.recorder.commit_finished(older_than=1e-9)
        assert hook.recorder.sink.flush(60) and device.waits == 0
        trial = smhook.create_trial(out_dir)
        assert trial.steps() == [0]
        assert trial.has_passed_step(1) is smhook.StepState.NOT_YET_AVAILABLE


@pytest.mark.parametrize(
    ("arguments", "most"),
    [
        ({}, MOST_LATE_STEPS),
        ({"on_finding": "stop"}, 0),
        (
            {
                "save_all": True,
                "save_config": smhook.SaveConfig(save_interval=1),
                "queue_bytes": 20_000,
            },
            2,
        ),
    ],
)
def test_how_far_a_device_may_lag(out_dir, arguments, most):
    seen = []
    with Hook(out_dir, strict=True, rules=seeing(seen), **arguments) as hook:
        hook.train([1] * 40)
        assert seen == list(range(40 - most))


@pytest.mark.parametrize("recorded", [2.0, np.float32(2)])
def test_a_recorded_loss_beats_a_detected_one_that_arrives_later(out_dir, recorded):
    with Hook(out_dir, strict=True) as hook, hook.step():
        Signals(hook.recorder).loss(hook.recorder.step, np.float32(1))
        hook.record_loss(recorded)
    assert smhook.create_trial(out_dir).tensor("loss").value(0) == 2
