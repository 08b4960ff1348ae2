import math

import numpy as np
import pytest

from smhook.rules import check
from smhook.values.info import Kind
from tests.rules.helpers import EVERY_25, Run, falling, saving

WHOLE = saving("weights", "gradients", "updates", "layers")
from_either = pytest.mark.parametrize("selection", [{}, WHOLE], ids=["health", "whole"])
LOSSES = falling(400)


def holding(value):
    array = np.ones((4, 4), np.float32)
    array[1, 2] = value
    return array


@from_either
def test_a_healthy_network_passes(out_dir, selection):
    result = Run(out_dir, **selection).train(60, LOSSES.item).finish()
    assert result.findings == []
    assert set(result.passed) >= {
        *("vanishing_gradient", "weight_update_ratio", "poor_weight_initialization"),
        *("all_zero", "unchanged_tensor", "exploding_tensor"),
    }


@from_either
@pytest.mark.parametrize(
    ("tensors", "rule", "layer"),
    [
        ({"gradients": (1e-7, 1e-5, 1e-2)}, "vanishing_gradient", "fc1"),
        ({"gradients": 1e-9}, "vanishing_gradient", "fc1"),
        ({"gradients": (1e-2, 0, 1e-2)}, "all_zero", "fc2"),
        ({"updates": (1e-3, 1, 1e-3)}, "weight_update_ratio", "fc2"),
        ({"updates": (1e-8, 1e-8, 1e-7)}, "weight_update_ratio", "fc3"),
        ({"updates": (1e-3, 0, 1e-3)}, "unchanged_tensor", "fc2"),
        ({"weights": 2.0}, "poor_weight_initialization", "fc1"),
        ({"weights": 1e-3}, "poor_weight_initialization", "fc1"),
        ({"weights": (0.25, np.ones((16, 16)), 0.25)}, "poor_weight_initialization", "fc2"),
        ({"weights": (0.25, 0, 0.25)}, "poor_weight_initialization", "fc2"),
    ],
)
def test_a_fault_is_named_with_its_layer(out_dir, selection, tensors, rule, layer):
    assert Run(out_dir, **selection).train(30, **tensors).found() == [(rule, layer, 0)]


@pytest.mark.parametrize(
    "tensors",
    [
        {"gradients": (1e-2, 1e-9, 1e-2)},  # a gated branch
        {"gradients": (None, 1e-2, 1e-2), "updates": (0, 1e-3, 1e-3)},  # a frozen layer
        {"weights": (0.25, 0.25, 1e-4)},  # a small head
    ],
)
def test_what_merely_looks_odd(out_dir, tensors):
    assert Run(out_dir).train(30, **tensors).found() == []


@pytest.mark.parametrize("loss", [0, 1e-6])
def test_a_loss_that_is_scaled_away_is_not_taken_for_convergence(out_dir, loss):
    run = Run(out_dir)
    for _ in range(30):
        run.network(step := run.begin(loss), gradients=0, updates=0)
        run.put(step, "Net_output_0", Kind.PREDICTION, run.normal(0.2))
    assert run.found() == [("all_zero", "fc3", 0)]


def test_small_gradients_and_updates_after_convergence(out_dir):
    run = Run(out_dir).train(200, LOSSES.item).train(400, 1e-9, gradients=1e-11, updates=0)
    assert run.found() == []


def test_weights_of_one_sign_amplify_by_their_mean(out_dir):
    run = Run(out_dir, rules="poor_weight_initialization")
    found = run.train(12, weights=run.normal(0.1) + 0.5).found()
    assert found == [("poor_weight_initialization", "fc1", 0)]


def test_large_pretrained_weights_are_not_an_initialisation(out_dir):
    run = Run(out_dir)
    weights = run.normal(2.0)
    weights[0, 0] = 40
    assert run.train(30, weights=weights).found() == []


def test_updates_are_inferred_from_whole_weights(out_dir):
    run = Run(out_dir, **saving("weights", "gradients", every=5))
    found = run.train(80, LOSSES.item, weights=(0.25, run.normal(0.25), 0.25), updates=None).found()
    assert found == [("unchanged_tensor", "fc2", 5)]


@pytest.mark.parametrize("selection", [{}, WHOLE], ids=["health", "whole"])
def test_the_first_bad_gradient_is_the_one_nearest_the_loss(out_dir, selection):
    run = Run(out_dir, **selection).train(25)
    run.network(run.begin(2.0), gradients=(holding(math.nan), holding(math.inf), 1e-2))
    assert run.found() == [("exploding_tensor", "fc2", 25)]


@pytest.mark.parametrize(("kind", "loss"), [(Kind.CUSTOM, 2.0), (Kind.GRADIENT, None)])
def test_a_nan_is_found_between_the_steps_that_all_rules_look_at(out_dir, kind, loss):
    run = Run(out_dir, **WHOLE).train(13)
    run.put(run.begin(loss), "x", kind, holding(math.nan))
    assert run.found() == [("exploding_tensor", None, 13)]


@pytest.mark.parametrize(
    ("kind", "value"), [(Kind.OUTPUT, -math.inf), (Kind.BATCH, -math.inf), (Kind.BATCH, math.nan)]
)
def test_masks_and_missing_values_that_do_no_harm(out_dir, kind, value):
    run = Run(out_dir)
    run.put(run.begin(2.0), "x", kind, holding(value))
    run.put(run.recorder.step, "empty", Kind.OUTPUT, np.zeros((0, 3)))
    assert "exploding_tensor" in run.finish().passed


@pytest.mark.parametrize(("next_loss", "fires"), [(2.0, False), (math.nan, True)])
def test_without_health_the_next_loss_tells_whether_a_scaler_skipped(out_dir, next_loss, fires):
    run = Run(out_dir, **WHOLE).train(2).train(1, gradients=holding(math.inf), updates=None)
    assert run.train(1, next_loss).found() == [("exploding_tensor", "fc3", 2)] * fires


def test_only_nan(out_dir):
    run = Run(out_dir, rules={"exploding_tensor": {"only_nan": True}})
    assert run.losses([1, math.inf, math.nan]).found() == [("exploding_tensor", None, 2)]


def test_an_incident_gives_the_place(out_dir):
    run = Run(out_dir)
    run.probes.non_finite(run.begin(1.0), "backward", layer="norm", operation="SqrtBackward0")
    (finding,) = run.finish().findings
    assert finding.layer == "norm"
    assert "in the backward pass, by the op SqrtBackward0 in norm." in finding.message


def scaled(run, skips, scale=2.0**40):
    for number, is_skipped in enumerate(skips):
        norm = math.inf if is_skipped else 1.0
        run.begin(LOSSES[number], gradient_norm=norm, update_skipped=is_skipped, loss_scale=scale)
        scale *= 0.5 if is_skipped else 1
    return [rule for rule, _, _ in run.found()]


def test_a_scaler_that_finds_its_range_is_healthy(out_dir):
    assert scaled(Run(out_dir), [1] * 24 + [0] * 50 + [1] + [0] * 20) == []


def test_a_scaler_that_keeps_skipping(out_dir):
    assert scaled(Run(out_dir), [0, 1] * 20) == ["half_precision_range"]


def test_a_nan_that_outlasts_the_scaler(out_dir):
    assert scaled(Run(out_dir), [1] * 30, 65536.0)[0] == "exploding_tensor"


@pytest.mark.parametrize(
    ("output", "gradients", "expected"),
    [
        (1, 1e-3, []),
        (-65504, 1e-3, []),
        (5e4, 1e-3, [("half_precision_range", "act", 0)]),
        (1, 1e-7, [("half_precision_range", "fc1", 3)]),
    ],
)
def test_float16(out_dir, output, gradients, expected):
    run = Run(out_dir)
    for _ in range(30):
        run.network(step := run.begin(2.0), gradients=gradients)
        run.put(step, "act_output_0", Kind.OUTPUT, holding(output).astype(np.float16), layer="act")
    assert run.found() == expected


def activations(run, function, make, steps=30):
    for _ in range(steps):
        step, output = run.begin(2.0), make()
        place = {"layer": "act", "layer_type": function.title()}
        run.put(step, "act_output_0", Kind.OUTPUT, output, **place)
        if run.probes.due(step):
            run.probes.activation(step, "act_output_0", function, output, 1, **place)
    return run.found()


@from_either
@pytest.mark.parametrize("shape", [(32, 20), (2, 20), (8, 20, 9, 9)])
@pytest.mark.parametrize(("dead", "expected"), [(17, [("dead_relu", "act", 0)]), (8, [])])
def test_dead_units(out_dir, selection, shape, dead, expected):
    run = Run(out_dir, **selection)

    def make():
        output = np.maximum(run.normal(1, shape), 0)
        output[:, :dead] = 0
        return output

    assert activations(run, "relu", make) == expected


def test_units_that_die_later_are_found_when_they_do(out_dir):
    run, is_alive = Run(out_dir), iter(np.arange(130) < 60)
    run.hook.get_collection("health").save_config = EVERY_25
    found = activations(run, "relu", lambda: np.abs(run.normal(1)) * next(is_alive), 130)
    assert found == [("dead_relu", "act", 75)]


@pytest.mark.parametrize(("loss", "severity"), [(LOSSES.item, "info"), (lambda n: 2.0, "warning")])
def test_units_that_training_prunes_matter_if_it_does_not_learn(out_dir, loss, severity):
    assert pruned(out_dir, loss, 101, after=3) == [(severity, 4)]


def test_a_short_run_that_prunes_its_units_gets_its_verdict_at_the_end(out_dir):
    assert pruned(out_dir, lambda n: 2.0, 30, after=1) == [("warning", 2)]


def pruned(out_dir, loss, steps, after):
    run = Run(out_dir, rules="dead_relu")
    for number in range(steps):
        step, output = run.begin(loss(number)), np.ones((128, 20))
        output[:, : 17 * (number > after)] = 0
        if run.probes.due(step):
            run.probes.activation(step, "act_output_0", "relu", output, 1, layer="act")
    return [(x.severity, x.step) for x in run.finish().findings]


def test_sparse_units_are_not_dead(out_dir):
    run = Run(out_dir)
    assert activations(run, "relu", lambda: np.maximum(run.normal(1, (32, 50)) - 1.5, 0)) == []


@from_either
@pytest.mark.parametrize(("size", "fires"), [(30, True), (2, False)])
@pytest.mark.parametrize("function", ["tanh", "sigmoid"])
def test_saturation(out_dir, selection, function, size, fires):
    run = Run(out_dir, **selection)
    squash = {"tanh": np.tanh, "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2}[function]
    found = activations(run, function, lambda: squash(run.normal(size)))
    assert found == [("saturated_activation", "act", 0)] * fires


@pytest.mark.parametrize(
    ("rule", "parameters"),
    [
        ("all_zero", {"threshold": 50}),
        ("unchanged_tensor", {"atol": 0.1}),
        ("tensor_variance", {"min_threshold": 0.5}),
        ("nlp_sequence_ratio", {"token_values": "7, 0", "token_thresholds_percent": "10, 60"}),
    ],
)
def test_rules_on_chosen_tensors(out_dir, rule, parameters):
    run = Run(out_dir, rules=[{rule: {"tensor_regex": "^mine", **parameters}}])
    for number in range(4):
        run.begin(1.0)
        run.hook.save_tensor("mine", np.array([0, 0, 0, 1 + number / 100]))
        run.hook.save_tensor("other", np.zeros(4))
    assert [(x.rule, x.tensor) for x in run.finish().findings] == [(rule, "mine")]


@from_either
def test_similar_across_runs(tmp_path, selection):
    for name, gradients in (("a", 1e-2), ("b", 1e-2), ("c", (1e-2, 2e-2, 1e-2))):
        Run(tmp_path / name, **selection).train(3).train(3, gradients=gradients).hook.close()
    rules = [{"similar_across_runs": {"other_trials": tmp_path / "a"}}]
    assert check(tmp_path / "b", rules).passed == ["similar_across_runs"]
    (finding,) = check(tmp_path / "c", rules).findings
    assert (finding.tensor, finding.step) == ("gradient/Net_fc2.weight", 3)


@pytest.mark.parametrize(("updates", "verb"), [(1.0, "Lower"), (1e-8, "Raise")])
def test_advice_quotes_the_rate_of_the_findings_step(out_dir, updates, verb):
    run = Run(out_dir, rules="weight_update_ratio")
    for number in range(220):
        step = run.begin(2.3, learning_rate=0.5 * 0.99**number)
        run.network(step, updates=updates if number >= 7 or updates < 1 else 1e-3)
    (finding,) = run.finish().findings
    assert finding.step == (7 if verb == "Lower" else 0)
    assert f"{verb} the learning rate from {0.5 * 0.99**finding.step:.2g}" in finding.advice


def test_large_updates_whose_harm_is_not_yet_known_do_not_pass(out_dir):
    result = Run(out_dir, rules="weight_update_ratio").train(6, updates=1.0).finish()
    assert (result.findings, result.passed) == ([], [])


def test_a_lasting_fault_is_told_in_the_numbers_of_its_first_step(out_dir):
    run = Run(out_dir, rules="vanishing_gradient")
    for number in range(60):
        sizes = (1e-9 / (number + 1), 1e-9, 0.02 * (number + 1))
        run.network(run.begin(2.3), gradients=tuple(np.full((16, 16), x) for x in sizes))
    (finding,) = run.finish().findings
    assert finding.step == 0
    assert "is 1e-09, against 0.02 in" in finding.message
