import threading

import pytest

import smhook
from smhook.profiler import NoProfile, breakdown, phases
from smhook.profiler.phases import PHASE_NAMES, Phase
from tests.helpers import notices
from tests.profiler.helpers import Loop, findings, milliseconds


def test_phases_add_up_to_the_step_and_steps_to_the_run(out_dir, clock):
    loop = Loop(out_dir, clock)
    loop.step(data_wait=7, other=3)
    loop.recorder.guard("work", clock.sleep)(2)
    loop.step(data_wait=9)
    trial = loop.close()

    assert milliseconds(trial, "data_wait") == [7, 9]
    assert milliseconds(trial, "forward") == [10, 10]
    assert milliseconds(trial, "backward") == [20, 20]
    assert milliseconds(trial, "optimizer") == [4, 4]
    assert milliseconds(trial, "other") == [3, 0]
    assert milliseconds(trial, "smhook") == [2, 0]
    assert milliseconds(trial, "step") == [46, 43]
    first, second = trial.tensor("profile/start").values().values()
    assert second - first == pytest.approx(0.046, abs=1e-5)


def test_the_hooks_time_is_taken_out_where_a_mark_falls_inside_a_callback(out_dir, clock):
    loop = Loop(out_dir, clock)

    def callback():
        clock.sleep(1)
        loop.profiler.enter(Phase.FORWARD)
        clock.sleep(2)

    with loop.hook.step():
        loop.recorder.guard("callback", callback)()
        clock.sleep(10)
    trial = loop.close()
    assert (milliseconds(trial, "forward"), milliseconds(trial, "smhook")) == ([10], [3])


def test_with_no_loader_a_gap_counts_to_the_next_step_and_not_to_the_last(out_dir, clock):
    trial = Loop(out_dir, clock).run(3, data_wait=0, other=50).close()
    assert milliseconds(trial, "other") == [0, 50, 50]


def test_an_update_noticed_only_at_the_next_batch_leaves_the_wait_to_that_batch(out_dir, clock):
    loop = Loop(out_dir, clock)
    for wait in (5, 6, 7):
        loop.spend("data_wait", wait)
        loop.recorder.finish_step()
        loop.recorder.begin_step(smhook.modes.TRAIN)
        loop.spend("backward", 1)
    assert milliseconds(loop.close(), "data_wait") == [5, 6, 7]


def test_a_step_with_two_updates_keeps_the_wait_between_them(out_dir, clock):
    loop = Loop(out_dir, clock)
    for _ in range(2):
        loop.step(data_wait=5)
        loop.spend("data_wait", 6)
        loop.spend("optimizer", 1)
        loop.recorder.finish_step()
    trial = loop.close()
    assert milliseconds(trial, "data_wait") == [11, 11]
    assert milliseconds(trial, "optimizer") == [5, 5]


def test_phases_that_are_not_told_apart(out_dir, clock):
    loop = Loop(out_dir, clock)
    loop.profiler.cannot_tell(Phase.FORWARD, Phase.BACKWARD, why="one graph")
    for waited in (4, 10):
        with loop.hook.step():
            loop.profiler.during(Phase.DATA_WAIT, clock.sleep, waited)
            clock.sleep(10 - waited)
    trial = loop.close()

    assert milliseconds(trial, "data_wait") == [4, 10]
    assert milliseconds(trial, "other") == [6, 0]
    times = breakdown(trial)
    assert times.not_measured == {"forward": "one graph", "backward": "one graph"}
    assert list(times.phases) == ["data_wait", "optimizer", "smhook", "other"]


def test_endless_marks_take_bounded_memory_and_lose_no_time(out_dir, clock, monkeypatch):
    monkeypatch.setattr(phases, "_MOST_NUMBERS", 3 * 50)
    loop = Loop(out_dir, clock).run(1)
    for _ in range(500):
        loop.spend("data_wait", 1)
        loop.recorder.guard("work", clock.sleep)(2)
    trial = loop.run(1).close()
    assert milliseconds(trial, "data_wait") == [1, 501]
    assert (milliseconds(trial, "smhook"), milliseconds(trial, "other")) == ([0, 1000], [0, 0])
    assert sum(map(len, trial.tensor("profile/events").values().values())) < 80


def test_breakdown_by_mode(out_dir, clock):
    loop = Loop(out_dir, clock)
    for wait in range(1, 22):
        loop.step(data_wait=wait)
        loop.step(smhook.modes.EVAL, data_wait=100, backward=0, optimizer=0)
    trial = loop.close()

    times = breakdown(trial)
    wait = times.phases["data_wait"]
    assert (times.mode, times.steps, tuple(times.phases)) == ("TRAIN", 21, PHASE_NAMES)
    assert (wait.median_ms, wait.p95_ms, wait.share) == pytest.approx((11, 20, 11 / 45))
    assert sum(each.share for each in times.phases.values()) == pytest.approx(1)
    assert breakdown(out_dir, "eval").step.median_ms == pytest.approx(110)
    with pytest.raises(NoProfile, match="PREDICT"):
        breakdown(trial, "predict")


def test_off_by_default(out_dir):
    loop = Loop(out_dir, profile=None).run(2)
    assert not loop.profiler.on
    assert "smhook-sampler" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(NoProfile, match="profile=True"):
        breakdown(loop.close())


def test_the_environment_turns_it_on_and_close_ends_the_sampler(out_dir, monkeypatch):
    monkeypatch.setenv("SMHOOK_PROFILE", "1")
    trial = Loop(out_dir, profile=None).run(2).close()
    assert trial.tensor("profile/step").steps() == [0, 1]
    assert "smhook-sampler" not in [thread.name for thread in threading.enumerate()]


def test_the_last_step_keeps_both_of_its_batches(out_dir):
    trial = Loop(out_dir).run(1).close()
    assert {"profile/events", "profile/system"} <= set(trial.tensor_names(step=0))
    assert breakdown(trial).system["worker_0"]["process_bytes"] > 1e6


class Accelerator:
    """Its clock runs at twice the host's, and it is `lag` seconds behind."""

    def __init__(self, clock, lag):
        self.clock, self.lag = clock, lag

    def stamp(self):
        return self.clock.now

    def has_passed(self, stamp):
        return stamp + self.lag <= self.clock.now

    def seconds(self, first, second):
        assert self.has_passed(second), "this would wait for the device"
        return 2 * (second - first)

    def allocated_bytes(self):
        return 1e9


def test_an_accelerators_times_come_late_and_are_read_at_their_own_step(out_dir, clock):
    loop = Loop(out_dir, clock)
    loop.profiler.use_device(Accelerator(clock, lag=0.08))
    for index in range(30):
        loop.step(optimizer=1004 if index == 12 else 4)
        loop.step(smhook.modes.EVAL, forward=3)
    trial = loop.close()

    times = breakdown(trial)
    assert times.clock == "device" and 26 <= times.steps < 30
    assert times.phases["forward"].mean_ms == pytest.approx(20)
    stall = findings(trial)["step_outlier"]
    assert stall.step == 12 and "2.1 s" in stall.message


def test_a_failing_accelerator_leaves_the_hosts_times(out_dir, clock):
    loop = Loop(out_dir, clock, strict=False)
    loop.profiler.use_device(Accelerator(None, lag=0))
    trial = loop.run(3).close()
    assert milliseconds(trial, "forward") == [10] * 3
    assert sum("timing the accelerator failed" in each for each in notices(trial)) == 1
