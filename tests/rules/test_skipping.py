"""A rule that could not have fired is skipped, with the true reason."""

import math

import numpy as np
import pytest

import smhook
from smhook.rules import Rule, check
from smhook.values.info import Kind
from tests.rules.helpers import EVAL, Run, falling, saving, skipped
from tests.rules.test_losses import epochs, noise
from tests.rules.test_probed import probed


def reason(run, rule):
    result = run.finish()
    assert rule not in result.passed
    return skipped(result)[rule]


def test_a_flat_loss_among_rivals(out_dir):
    run = Run(out_dir)
    for loss in 1.4 * noise(250):
        if run.probes.due(step := run.begin(loss)):
            run.probes.rivals(step)
    assert "GAN" in reason(run, "loss_not_decreasing")


def test_a_run_that_ends_in_warm_up(out_dir):
    run = Run(out_dir)
    for number, loss in enumerate(2.3 * noise(300)):
        run.network(run.begin(loss, learning_rate=number * 1e-9), updates=0)
    reasons = skipped(run.finish())
    for rule in ("loss_not_decreasing", "weight_update_ratio", "unchanged_tensor"):
        assert "warm" in reasons[rule]


def test_a_trained_model_whose_low_loss_stays_flat(out_dir):
    run = Run(out_dir)
    for loss in 0.05 * noise(250):
        run.put(run.begin(loss), "Net_output_0", Kind.PREDICTION, run.normal(4, (8, 10)))
    assert "trained already" in reason(run, "loss_not_decreasing")


@pytest.mark.parametrize(
    ("losses", "updates", "words"),
    [
        (falling(30), 1e-3, "over 50 steps"),
        (2.3 * noise(80, 0.002), 1e-4, "moved too little"),
        (np.tile([3.0, 0.01], 32), 1e-2, "too noisy"),
    ],
)
def test_a_loss_that_cannot_tell(out_dir, losses, updates, words):
    run = Run(out_dir).train(len(losses), losses.item, updates=updates)
    said = reason(run, "loss_not_decreasing")
    assert said.startswith("no data") and words in said


def test_pretrained_weights(out_dir):
    run = Run(out_dir)
    weights = run.normal(0.25)
    weights[0, 0] = 40
    assert "pretrained" in reason(run.train(12, weights=weights), "poor_weight_initialization")


def test_a_layer_at_zero_in_a_run_too_short_to_move_it(out_dir):
    run = Run(out_dir).train(2, weights=(0.25, 0, 0.25))
    assert reason(run, "poor_weight_initialization").startswith("no data")


def test_a_fault_that_begins_just_before_the_end(out_dir):
    run = Run(out_dir).train(20).train(10, gradients=(1e-9, 1e-9, 1e-2))
    assert "from step 25 on" in reason(run, "vanishing_gradient")


@pytest.mark.parametrize(
    ("validations", "words"),
    [([], "no data"), ([1.5, 3, 4], "no data"), ([150, 80, 90, 100, 120], "scale")],
)
def test_validations_that_cannot_show_overfitting(out_dir, validations, words):
    run = Run(out_dir).losses([2.3])
    assert words in reason(epochs(run, validations) if validations else run, "overfit")


@pytest.mark.parametrize(
    ("predicted", "words"), [([0, 1], "three"), ([0, 0, 0, 0, 0], "yet"), ([1, 2, 3, 0], "yet")]
)
def test_confusion_needs_other_classes_that_the_model_knows(out_dir, predicted, words):
    run, labels = Run(out_dir), np.arange(120) % len(predicted)
    scores = np.eye(len(predicted))[predicted][labels]
    probed(run, lambda step: run.probes.classes(step, labels, scores))
    assert words in reason(run, "confusion")


def test_a_batch_that_is_all_of_the_data(out_dir):
    run = Run(out_dir)
    probed(run, lambda step: run.probes.batch(step, [np.eye(8)], 8, batches=1))
    assert "all of the data" in reason(run, "repeated_batch")


def test_importance_among_few_features(out_dir):
    run = Run(out_dir)
    probed(run, lambda step: run.probes.importance(step, {"age": 1, "id": 99}, 2))
    assert "few features" in reason(run, "feature_importance_overweight")


def test_a_scaler_that_never_made_an_update(out_dir):
    run = Run(out_dir)
    for number in range(5):
        run.begin(2.0, update_skipped=1, loss_scale=2.0 ** (30 - number))
    assert "looking for its range" in reason(run, "half_precision_range")


@pytest.mark.parametrize(
    ("schedule", "is_judged"),
    [
        ({"save_interval": 1}, True),
        ({"save_interval": 500}, False),
        ({"save_interval": 13}, False),
        ({"save_interval": 1, "end_step": 10}, False),
    ],
)
def test_no_nan_in_the_steps_saved_is_not_no_nan(out_dir, schedule, is_judged):
    selection = saving("gradients") | {"save_config": smhook.SaveConfig(**schedule)}
    losses = [math.nan if number == 20 and not is_judged else 1.0 for number in range(40)]
    result = Run(out_dir, **selection).train(40, losses.__getitem__).finish()
    assert ("exploding_tensor" in result.passed) == is_judged
    assert skipped(result).get("exploding_tensor", "no data").startswith("no data")


READINGS = {
    "scalar": lambda step, name: step.scalars.get(name),
    "scalars": lambda step, name: [step.scalars[x] for x in step.scalars if x == name],
    "statistic": lambda step, name: step.statistic(name, "max"),
    "value": lambda step, name: step.value(name),
    "kind": lambda step, name: [
        step.statistic(x, "l2") for x in step.names(Kind.LOSS if name == "loss" else Kind.LABEL)
    ],
    "mode": lambda step, name: (name == "loss" or step.mode is EVAL) and dict(step.scalars),
}


@pytest.mark.parametrize("name", ["loss", "los"])
@pytest.mark.parametrize("reading", READINGS)
def test_a_users_rule_passes_only_if_it_got_a_value(out_dir, reading, name):
    class Mine(Rule):
        def observe(self, step):
            assert isinstance(step.scalars, dict)
            READINGS[reading](step, name)

    result = Run(out_dir, rules=[Mine], strict=True).train(3).finish()
    assert result.passed == ["mine"] * (name == "loss")
    assert [x.reason[:25] for x in result.skipped] == ["no data: it got no values"] * (
        name == "los"
    )


@pytest.mark.parametrize(("collection", "passes"), [("losses", True), ("labels", False)])
def test_a_smdebug_rule_that_loops_over_no_names(out_dir, collection, passes):
    class Mine(Rule):
        def __init__(self, base_trial):
            super().__init__(base_trial)
            self.trial = base_trial

        def invoke_at_step(self, step):
            names = self.trial.tensor_names(collection=collection)
            return any(self.trial.tensor(name).value(step) > 5 for name in names)

    Run(out_dir).losses([1, 2]).hook.close()
    result = check(out_dir, [Mine])
    assert result.passed == ["mine"] * passes
    assert all(each.reason.startswith("no data") for each in result.skipped)
