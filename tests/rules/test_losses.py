import math
import re

import numpy as np
import pytest

import smhook
from smhook.values.info import Kind
from tests.rules.helpers import EVAL, Run, falling, skipped


def noise(steps, size=0.02, seed=0):
    return np.random.default_rng(seed).lognormal(0, size, steps)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
@pytest.mark.parametrize(("steps", "size"), [(30, 0.05), (100, 0.3), (3000, 0.05), (3000, 0.7)])
def test_a_falling_loss_is_healthy_at_any_scale_length_and_noise(out_dir, scale, steps, size):
    assert Run(out_dir).losses(scale * falling(steps, size)).found() == []


@pytest.mark.parametrize("scale", [1e-4, -3, 1e5])
@pytest.mark.parametrize(("steps", "at"), [(80, 79), (500, 200)])
def test_a_flat_loss(out_dir, scale, steps, at):
    found = Run(out_dir).losses(scale * noise(steps)).found()
    assert found == [("loss_not_decreasing", None, at)]


def test_a_fall_that_is_likely_but_not_sure_gets_no_verdict(out_dir):
    losses = np.linspace(10.2, 9.2, 200) + 1.5 * (-1) ** np.arange(200)
    assert Run(out_dir).losses(losses).found() == []
    assert "too noisy" in skipped(smhook.check(out_dir))["loss_not_decreasing"]


@pytest.mark.parametrize(("updates", "fires"), [(1e-4, False), (5e-3, True)])
def test_a_slight_fall_is_enough_while_the_weights_have_hardly_moved(out_dir, updates, fires):
    losses = np.linspace(2.3, 2.28, 80) * noise(80, 0.002)
    found = Run(out_dir).train(80, losses.item, updates=updates).found()
    assert found == [("loss_not_decreasing", None, 79)] * fires


@pytest.mark.parametrize(("end", "fires"), [(2.27, False), (2.298, True)])
def test_a_steady_creep_is_no_plateau(out_dir, end, fires):
    losses = np.linspace(2.3, end, 250) * noise(250, 0.002)
    found = Run(out_dir).train(250, losses.item, updates=1e-4).found()
    assert found == [("loss_not_decreasing", None, 200)] * fires


def test_a_flat_loss_is_not_judged_during_warm_up(out_dir):
    run = Run(out_dir)
    for number, loss in enumerate([*2.3 * noise(400), *falling(100)]):
        run.begin(loss, learning_rate=min(number, 400) * 1e-6)
    assert run.found() == []


def test_a_flat_loss_is_not_held_against_a_resumed_run(out_dir):
    Run(out_dir).losses(falling(300)).hook.close()
    assert Run(out_dir, resume=True).losses(0.1 * noise(300)).found() == []


def test_a_loss_of_the_wrong_sign_runs_away(out_dir):
    (finding,) = Run(out_dir).losses(-2 - np.arange(100.0) ** 3).finish().findings
    assert "without bound" in finding.message


@pytest.mark.parametrize("is_cross_entropy", [True, False])
def test_only_a_cross_entropy_can_settle_at_guessing(out_dir, is_cross_entropy):
    run = Run(out_dir)
    for loss in (math.log(10) + 3 * np.exp(-np.arange(100) / 3)) * noise(100):
        run.put(step := run.begin(loss), "Net_output_0", Kind.PREDICTION, run.normal(0.1, (8, 10)))
        if is_cross_entropy and run.probes.due(step):
            run.probes.cross_entropy(step, 10)
    messages = [finding.message for finding in run.finish().findings]
    assert ["guessing among 10 classes" in x for x in messages] == [True] * is_cross_entropy


def test_the_validation_loss_can_be_chosen(out_dir):
    rules = [{"loss_not_decreasing": {"mode": "eval", "num_steps": 20}}]
    run = Run(out_dir, rules=rules).losses(falling(50)).losses(noise(30), EVAL)
    (finding,) = run.finish().findings
    assert (finding.mode, finding.step, finding.global_step) == (EVAL, 20, 70)


@pytest.mark.parametrize(
    ("spike", "size"), [([9.0], 0.3), ([0.3, 1, 4, 20], 0.3), ([1.2], 0.01)], ids=str
)
def test_a_spike(out_dir, spike, size):
    losses = falling(300, size)
    losses[200 : 200 + len(spike)] = spike
    ((rule, _, step),) = Run(out_dir).losses(losses).found()
    assert rule == "loss_spike"
    assert 200 <= step < 200 + len(spike)


@pytest.mark.parametrize(("rate", "fires"), [(0.3, True), (0.01, False)])
def test_a_jump_of_the_rate_is_named_unless_it_is_a_restart(out_dir, rate, fires):
    run = Run(out_dir)
    for number, loss in enumerate([*falling(200, 0.01), 1.2, 1.0]):
        run.begin(loss, learning_rate=rate if number >= 199 else 0.01 * 0.98**number)
    messages = [finding.message for finding in run.finish().findings]
    assert ["At step 199 the learning rate had jumped" in x for x in messages] == [True] * fires


def test_one_hard_batch_is_no_spike(out_dir):
    losses = falling(300, 0.3)
    losses[200] = 1.2
    assert Run(out_dir).losses(losses).found() == []


@pytest.mark.parametrize(("rows", "peak", "fires"), [(2, 6, False), (2, 40, True), (64, 6, True)])
def test_one_hard_example_in_a_tiny_batch_is_no_spike(out_dir, rows, peak, fires):
    run = Run(out_dir)
    for number, loss in enumerate(falling(300, 0.3)):
        step = run.begin(peak if number == 200 else loss)
        run.probes.batch(step, [run.normal(1, (rows, 4))], rows=rows)
    assert run.found() == [("loss_spike", None, 200)] * fires


def test_a_spike_that_ends_in_a_nan_goes_beneath_it(out_dir):
    (finding,) = Run(out_dir).losses([*falling(100), 50, 1e9, math.inf]).finish().findings
    assert (finding.rule, finding.severity, finding.step) == ("exploding_tensor", "error", 102)
    assert "diverging" in finding.message
    assert ("loss_spike", 100) in [(x.rule, x.step) for x in finding.consequences]


def test_a_summed_loss_is_taken_per_example(out_dir):
    run = Run(out_dir)
    for number, loss in enumerate(falling(200)):
        rows = 4096 if number == 150 else 32
        run.begin(loss * rows, batch_size=rows)
    assert run.found() == []


def epochs(run, validations):
    training = falling(20 * len(validations)).reshape(-1, 20)
    for losses, validation in zip(training, validations, strict=True):
        run.losses(losses).losses([validation] * 3, EVAL)
    return run


@pytest.mark.parametrize(
    ("validations", "expected"),
    [
        ([1.5, 0.8, 0.5, 0.4, 0.4, 0.42, 0.45, 0.44, 0.46, 0.45], []),
        ([1.5, 1.2, 1.1, 1.3, 1.5, 1.7, 1.9], ["overfit"]),
        ([1.2, 0.6, 0.3, 0.2, 0.6, 0.62, 0.65, 0.7, 0.7, 0.7], ["overtraining"]),
        ([150, 80, 50, 40, 40, 42, 45, 44, 46, 45], []),  # a sum, not a mean
    ],
)
def test_validation(out_dir, validations, expected):
    assert [rule for rule, _, _ in epochs(Run(out_dir), validations).found()] == expected


def test_a_ratio_that_is_given_is_taken_literally(out_dir):
    rules = [{"overfit": {"ratio_threshold": 0.1, "patience": 1}}]
    assert epochs(Run(out_dir, rules=rules), [1.5, 1.2]).found() == [("overfit", None, 5)]


def test_a_validation_loss_saved_as_a_scalar_is_understood(out_dir):
    run = Run(out_dir)
    for number, loss in enumerate(falling(200)):
        run.begin(loss)
        if number % 20 == 19:
            run.hook.save_scalar("val_loss", 1 + number / 100)
    assert [finding.tensor for finding in run.finish().findings] == ["scalar/val_loss"]


@pytest.mark.parametrize(("metric", "expected"), [("logloss", ["overfit"]), ("auc", [])])
def test_a_boosters_metrics(out_dir, metric, expected):
    run = Run(out_dir)
    for number in range(40):
        step = run.begin()
        for name, value in (("train", 0.6 * 0.9**number), ("test", 0.6 + number / 100)):
            step.scalar(run.recorder.declare(f"{name}-{metric}", Kind.METRIC), value)
    assert [rule for rule, _, _ in run.found()] == expected


def test_one_more_wrong_example_is_no_overfit(out_dir):
    run = Run(out_dir)
    for number in range(40):
        step = run.begin()
        for name, value in (("train", 0.02 * (number < 3)), ("test", 0.03 + 0.01 * (number > 9))):
            step.scalar(run.recorder.declare(f"{name}-error", Kind.METRIC), value)
    assert run.found() == []


def test_a_result_prints_as_a_few_lines(out_dir):
    first, last = str(Run(out_dir).losses([1.0, math.nan]).finish()).splitlines()
    assert first.startswith("error: exploding_tensor at TRAIN step 1: loss holds NaN")
    assert re.fullmatch(r"\d+ rules passed, \d+ skipped\.", last)


@pytest.mark.parametrize("steps", [12, 30, 100, 600])
@pytest.mark.parametrize("course", [np.linspace, np.geomspace])
def test_a_loss_that_begins_below_zero_and_never_slows(out_dir, course, steps):
    run = Run(out_dir)
    for loss in course(-2.3, -205, steps) * noise(steps):
        run.put(run.begin(loss), "Net_output_0", Kind.PREDICTION, run.normal(-loss, (8, 10)))
    (finding,) = run.finish().findings
    assert "without bound" in finding.message


@pytest.mark.parametrize(("first", "last"), [(40, -205), (-2.3, -205), (-0.01, -0.95), (-1, -9)])
@pytest.mark.parametrize("steps", [30, 100, 600])
def test_a_likelihood_that_goes_below_zero_and_converges(out_dir, first, last, steps):
    losses = last + (first - last) * np.exp(-np.arange(steps) / 30)
    result = Run(out_dir).losses(losses * noise(steps, 0.01)).finish()
    assert result.findings == []
    assert steps < 600 or "loss_not_decreasing" in result.passed


@pytest.mark.parametrize(
    ("losses", "fires"),
    [
        (np.full(100, 0.693), True),
        (0.693 + 0.06 * np.exp(-np.arange(100) / 4), True),  # the head only loses its bias
        (np.linspace(0.71, 0.68, 100), False),
        (np.linspace(0.69, 0.3, 100), False),
    ],
)
@pytest.mark.parametrize("has_labels", [True, False])
def test_a_fine_tune_that_stays_at_chance(out_dir, losses, fires, has_labels):
    run = Run(out_dir)
    for loss in losses * noise(100):
        run.network(step := run.begin(loss), updates=5e-5)
        run.put(step, "Net_output_0", Kind.PREDICTION, scores := run.normal(0.1, (16, 2)))
        if run.probes.due(step):
            run.probes.cross_entropy(step, 2)
        if has_labels and run.probes.due(step):
            run.probes.classes(step, np.arange(16) % 2, scores)
    assert run.found() == [("loss_not_decreasing", None, 99)] * fires


def inaccurate(out_dir, losses, classes, updates):
    """The verdict on a classifier whose predictions are no better than guesses."""
    run = Run(out_dir)
    for loss in losses:
        run.network(step := run.begin(loss), updates=updates)
        if run.probes.due(step):
            run.probes.cross_entropy(step, classes)
            run.probes.classes(step, np.arange(40) % classes, run.normal(0.1, (40, classes)))
    return run.finish()


@pytest.mark.parametrize("updates", [2e-4, 2e-3])
@pytest.mark.parametrize(
    ("course", "fires"),
    [
        ([2.31, 2.27, 2.23, 2.19, 2.13], False),
        ([2.31, 2.28, 2.18, 2.18, 2.18], False),  # it pauses on its way
        ([3.2, 2.9, 2.65, 2.45, 2.25], False),  # it passes through from above
        ([3.2, 2.3, 2.3, 2.3, 2.3], True),
        ([2.31, 2.28, 2.26, 2.26, 2.26], True),  # some wrong labels are memorised
    ],
    ids=str,
)
def test_a_loss_that_clearly_falls_has_not_settled(out_dir, course, fires, updates):
    losses = np.interp(np.linspace(0, 4, 201), range(5), course) * noise(201, 0.01)
    result = inaccurate(out_dir, losses, 10, updates)
    assert [(x.step, "settled" in x.message) for x in result.findings] == [(200, True)] * fires


def test_a_loss_that_may_be_leaving_that_of_guessing_does_not_pass(out_dir):
    result = inaccurate(out_dir, np.linspace(2.31, 2.13, 201) * noise(201, 0.01), 10, 2e-3)
    assert "leaving" in skipped(result)["loss_not_decreasing"]


@pytest.mark.parametrize(
    ("level", "spread", "fires"), [(0.683, 0.02, False), (0.683, 0.002, True), (0.697, 0.02, True)]
)
def test_noise_may_hide_that_a_fine_tune_has_left_chance(out_dir, level, spread, fires):
    losses = np.r_[np.full(20, 0.693), np.full(60, level)] + spread * (-1) ** np.arange(80)
    result = inaccurate(out_dir, losses, 2, 2e-5)
    assert [x.rule for x in result.findings] == ["loss_not_decreasing"] * fires
    assert "loss_not_decreasing" not in result.passed


def test_a_spike_gives_the_loss_of_its_own_step_and_dates_the_peak(out_dir):
    (finding,) = Run(out_dir).losses([*falling(200), 9, 20, 1]).finish().findings
    assert finding.step == 200
    assert "to 9;" in finding.message and "reached 20 at step 201" in finding.message


def test_a_negated_cross_entropy_is_found_before_it_has_got_far(out_dir):
    run = Run(out_dir)
    for loss in np.linspace(-math.log(4), -3, 30) * noise(30):
        if run.probes.due(step := run.begin(loss)):
            run.probes.classes(step, np.arange(16) % 4, run.normal(0.1, (16, 4)))
    (finding,) = run.finish().findings
    assert "sign" in finding.message


@pytest.mark.parametrize("peak", [8, 80])
def test_a_classifier_that_diverges_is_not_trained_already(out_dir, peak):
    run, labels = Run(out_dir), np.arange(64) % 4
    for loss in (1.4, *(8 + (peak - 8) * np.exp(-np.arange(99) / 20)) * noise(99)):
        if run.probes.due(step := run.begin(loss)):
            run.probes.classes(step, labels, 50 * np.eye(4)[labels * (np.arange(64) > 15)])
    (finding,) = run.finish().findings
    assert finding.rule == "loss_not_decreasing" and "far above guessing" in finding.message
