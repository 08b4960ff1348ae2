"""Faults that begin between two looks, and states that pass by themselves."""

import numpy as np
import pytest

from smhook.probes import LayerMode
from tests.rules.helpers import EVERY_25, Run, skipped

ONSET = 130


def train(run, show, steps=330, burst_at=None):
    """Returns each finding's rule and step, and the step after which the job had it."""
    known_at = []
    for number in range(steps):
        step = run.begin(2.0)
        known_at += [number - 1] * (len(run.live) - len(known_at))
        if step.plan.health_due:
            show(step, number)
        if number == burst_at:
            run.recorder.look_closely(14)
    found = run.finish().findings
    return [(x.rule, x.step, at) for x, at in zip(found, known_at, strict=True)]


def dying(run, share, lasts=1000):
    def show(step, number):
        output = np.abs(run.normal(1, (32, 20)))
        output[:, : int(20 * share) * (ONSET <= number < ONSET + lasts)] = 0
        run.probes.activation(step, "act_output_0", "relu", output, -1, layer="act")

    return show


@pytest.mark.parametrize(("share", "known_at"), [(1.0, 207), (0.8, 250)])
def test_a_rule_asks_for_the_looks_that_it_needs(out_dir, share, known_at):
    run = Run(out_dir, rules=["dead_relu"])
    assert train(run, dying(run, share)) == [("dead_relu", 200, known_at)]


def test_the_earlier_schedule_gives_the_earlier_verdict(out_dir):
    run = Run(out_dir, rules=["dead_relu"])
    run.hook.get_collection("health").save_config = EVERY_25
    assert train(run, dying(run, 1.0)) == [("dead_relu", 150, 200)]


@pytest.mark.parametrize(("lasts", "expected"), [(30, []), (1000, [("all_zero", 131, 181)])])
def test_a_burst_of_looks_does_not_make_a_rest_a_fault(out_dir, lasts, expected):
    run = Run(out_dir, rules=["all_zero"])

    def show(step, number):
        rests = ONSET <= number < ONSET + lasts
        run.network(step, gradients=(1e-2, 0.0 if rests else 1e-2, 1e-2))

    assert train(run, show, burst_at=ONSET) == expected


@pytest.mark.parametrize(("lasts", "expected"), [(20, []), (1000, [("repeated_batch", 131, 195)])])
def test_some_steps_on_one_batch_are_no_stuck_loader(out_dir, lasts, expected):
    run = Run(out_dir, rules=["repeated_batch"])

    def show(step, number):
        batch = ONSET if ONSET <= number < ONSET + lasts else number
        run.probes.batch(step, [np.arange(8.0).reshape(4, 2) + batch], 4, 50)

    assert train(run, show, burst_at=ONSET) == expected


def test_a_wrong_mode_is_confirmed_on_the_next_step(out_dir):
    run = Run(out_dir, rules=["wrong_mode"])

    def show(step, number):
        run.probes.layer_modes(step, [LayerMode("drop", "Dropout", number < ONSET)])

    assert train(run, show) == [("wrong_mode", 200, 201)]


def test_a_sign_at_the_end_is_not_passed(out_dir):
    run = Run(out_dir, rules=["dead_relu"])
    assert train(run, dying(run, 0.8), steps=210) == []
    assert "from step 200 on" in skipped(run.finish())["dead_relu"]


@pytest.mark.parametrize("is_mixed", [True, False])
def test_two_classes_that_seem_mixed_get_more_examples(out_dir, is_mixed):
    run, labels = Run(out_dir, rules=["confusion"]), np.arange(20) % 4
    predicted = np.where((labels < 2) & (np.arange(20) < 10) & is_mixed, 1 - labels, labels)
    looked = []
    for number in range(290):
        if (step := run.begin(1.0)).plan.health_due:
            run.probes.classes(step, labels, np.eye(4)[predicted])
            looked.append(number)
    assert [x.rule for x in run.finish().findings] == ["confusion"] * is_mixed
    assert looked[10:] == (list(range(25, 290, 25)) if is_mixed else [25, 50, 100, 200])
