"""The cost meter, on a clock that the test moves, so that no real timing is asserted."""

import logging

import numpy as np
import pytest

import smhook
from tests.helpers import notices, record, saving_all

TRAINING, FIXED, SAVING = 0.010, 0.00001, 0.005


def train(hook, steps, health_secs=0.0):
    clock = {"wall": 0.0, "own": 0.0}
    hook.recorder.clocks = lambda: (clock["wall"], clock["own"])
    with hook:
        for _ in range(steps):
            record(hook, {"w": np.zeros(1000, np.float32)})
            plan = hook.recorder.step.plan
            own = FIXED + SAVING * ("all" in plan.collections) + health_secs * plan.health_due
            clock["own"] += own
            clock["wall"] += own + TRAINING
    return smhook.create_trial(hook.out_dir), clock


def estimates(caplog):
    return [entry for entry in caplog.records if "recording takes" in entry.getMessage()]


def test_one_estimate_of_time_size_and_the_dearest_collection(out_dir, caplog):
    trial, _ = train(saving_all(out_dir, every=10, health=False), 50)
    (estimate,) = [note.data for note in trial.notes("estimate")]
    assert estimate["seconds_per_step"] == pytest.approx(FIXED + SAVING / 10)
    assert estimate["bytes_per_hour"] == pytest.approx(4180 / 10 * 3600 / 0.01051, rel=0.01)
    assert estimate["dearest"] == "all"
    assert trial.notes("cost")[0].data["steps"] == 50
    assert not estimates(caplog)  # a light cost is for `inspect`


def test_saving_everything_on_every_step_gets_a_warning(out_dir, caplog):
    train(saving_all(out_dir), 30)
    (warning,) = estimates(caplog)
    assert warning.levelno == logging.WARNING
    assert "save_interval" in warning.getMessage()


def test_a_budget_is_held_by_a_power_of_two_and_the_skips_are_recorded(out_dir):
    trial, clock = train(saving_all(out_dir, max_overhead=0.02), 1000)
    saved = trial.tensor("w").steps()
    assert clock["own"] / (clock["wall"] - clock["own"]) < 0.02
    assert saved[-3:] == [928, 960, 992]
    assert trial.notes("budget")[-1].data["stretch"] == 32
    assert trial.notes("cost")[0].data["skipped"]["all"] == 1000 - len(saved)


def test_a_dear_selection_does_not_stretch_health(out_dir):
    hook = saving_all(out_dir, every=2, max_overhead=0.02)
    trial, clock = train(hook, 1000, health_secs=0.001)
    assert clock["own"] / (clock["wall"] - clock["own"]) < 0.025  # its first ten steps included
    assert set(trial.with_health().tensor("w").steps()) >= {25, 50, *range(0, 1000, 100)}
    assert set(trial.notes("cost")[0].data["skipped"]) == {"all", "losses"}


def test_a_dear_health_is_stretched_itself(out_dir):
    trial, _ = train(smhook.BaseHook(out_dir, max_overhead=0.02), 900, health_secs=0.06)
    assert trial.tensor("w").steps() == [*range(10), 25, 50, 400, 800]


def test_a_heavy_selection_gets_its_warning_though_health_is_dearer(out_dir, caplog):
    train(saving_all(out_dir, every=4), 30, health_secs=0.2)
    (warning,) = estimates(caplog)
    assert "select less than save_all" in warning.getMessage()


def test_a_budget_that_cannot_be_held_is_reported(out_dir):
    trial, _ = train(saving_all(out_dir, every=2, max_overhead=0.0001), 30)
    assert any("cannot be held" in text for text in notices(trial))


@pytest.mark.parametrize(
    ("steps", "bytes_a_step"), [([], 0), ([19], 0), (range(0, 50, 5), 200_000)]
)
def test_the_scripts_own_tensors_count_by_how_often_they_come(out_dir, steps, bytes_a_step):
    hook = smhook.BaseHook(out_dir)
    hook.recorder.clocks = lambda: (hook.recorder.position.global_step * 1.0, 0.0)
    with hook:
        for step in range(30):
            record(hook, {"loss": 1.0})
            if step in steps:
                hook.save_tensor("images", np.zeros(1_000_000, np.uint8))
    (estimate,) = smhook.create_trial(out_dir).notes("estimate")
    assert estimate.data["bytes_per_hour"] / 3600 == pytest.approx(bytes_a_step + 88, rel=0.05)
