"""The rules that read what adapters show to Probes."""

import numpy as np
import pytest

from smhook.probes import LayerMode, sample_batch, sample_units
from smhook.rules.confusion import confusion_matrix
from smhook.values.info import Kind
from tests.rules.helpers import EVAL, LAYERS, TRAIN, Run, falling, saving

WEIGHTS = [f"Net_{layer}.weight" for layer in LAYERS]


def probed(run, show, steps=60, mode=TRAIN):
    for loss in falling(steps):
        step = run.begin(loss, mode)
        if run.probes.due(step):
            run.put(step, "Net_output_0", Kind.OUTPUT, run.normal(0.5))
            show(step)
    return run


def verdicts(run):
    return [(x.rule, x.severity, x.layer) for x in run.finish().findings]


@pytest.mark.parametrize("shape", [(1000, 5000), (3, 2), (64, 300, 57, 57), (16, 999, 768)])
def test_a_sample_is_small_and_its_own_sample(shape):
    tensor = np.broadcast_to(np.arange(shape[-1]), shape)
    for sample in (sample_batch, lambda x: sample_units(x, 1)):
        assert 0 < sample(tensor).size <= 65536
        np.testing.assert_array_equal(sample(sample(tensor)), sample(tensor))


@pytest.mark.parametrize(
    ("labels", "scores", "expected"),
    [
        ([0, 1, 1, -100], [[2, 1], [2, 1], [0, 3], [1, 0]], [[1, 0], [1, 1]]),
        ([[1, 0], [0, 1]], [[0.1, 0.9], [0.2, 0.8]], [[0, 1], [0, 1]]),
        ([0, 1], [0.3, 0.6], [[1, 0], [0, 1]]),
        ([0, 1], [0.3, -0.6], [[0, 1], [1, 0]]),
        ([0.5, 1.0], [0.3, 0.6], None),
        ([[1, 1], [0, 1]], [[0.1, 0.9], [0.2, 0.8]], None),
    ],
)
def test_confusion_matrix(labels, scores, expected):
    matrix = confusion_matrix(np.array(labels), np.array(scores))
    assert (None if matrix is None else matrix.tolist()) == expected


@pytest.mark.parametrize(
    ("optimized", "with_gradient", "expected"),
    [
        (WEIGHTS, WEIGHTS, []),
        (WEIGHTS[:2], WEIGHTS, [("parameter_not_updated", "warning", "fc3")]),
        (WEIGHTS, WEIGHTS[2:], [("parameter_not_updated", "warning", "fc1")]),
        (WEIGHTS[2:], WEIGHTS[2:], []),  # a backbone run without autograd
    ],
)
def test_parameter_not_updated(out_dir, optimized, with_gradient, expected):
    run = Run(out_dir)

    def show(step):
        moving = set(optimized) & set(with_gradient)
        run.network(step, updates=tuple(1e-3 * (name in moving) for name in WEIGHTS))
        lists = {"optimized": optimized, "with_gradient": with_gradient}
        run.probes.parameters(step, trainable=WEIGHTS, frozen=[], **lists)

    assert verdicts(probed(run, show)) == expected


@pytest.mark.parametrize(("stale", "fires"), [(range(1, 99), True), ([4], False)])
def test_missing_zero_grad(out_dir, stale, fires):
    run = Run(out_dir)
    probed(run, lambda step: run.probes.stale_gradients(step, step.mode_step in stale))
    assert run.found() == [("missing_zero_grad", None, 1)] * fires


@pytest.mark.parametrize("function", ["softmax", None])
def test_double_softmax(out_dir, function):
    run = Run(out_dir)
    probed(run, lambda step: run.probes.logits(step, "cross_entropy", function, "out"))
    assert run.found() == [("double_softmax", "out", 0)] * bool(function)


@pytest.mark.parametrize(
    ("mode", "norm", "dropout", "frozen", "expected"),
    [
        (TRAIN, True, True, False, []),
        (TRAIN, False, False, False, [("wrong_mode", "warning", "bn")]),
        (TRAIN, False, True, True, []),
        (TRAIN, False, True, False, [("wrong_mode", "info", "bn")]),
        (EVAL, False, True, False, [("wrong_mode", "warning", "drop")]),
    ],
)
def test_wrong_mode(out_dir, mode, norm, dropout, frozen, expected):
    run = Run(out_dir)
    layers = [LayerMode("bn", "BatchNorm2d", norm, frozen), LayerMode("drop", "Dropout", dropout)]
    probed(run, lambda step: run.probes.layer_modes(step, layers), mode=mode)
    assert verdicts(run) == expected


@pytest.mark.parametrize(
    ("which", "rows", "batches", "severity"),
    [
        (lambda n: n, 32, None, None),
        (lambda n: n % 5, 32, None, None),  # short epochs, not shuffled
        (lambda n: 0, 32, None, "info"),  # it may be all of the data
        (lambda n: 0, 300, 10, "warning"),
        (lambda n: 0, 32, 1, None),
        (lambda n: 0, 1797, None, "info"),
        (lambda n: n // 2, 32, None, "warning"),
        (lambda n: min(n, 60), 32, None, "warning"),
    ],
)
def test_repeated_batch(out_dir, which, rows, batches, severity):
    run = Run(out_dir)

    def show(step):
        batch = np.random.default_rng(which(step.mode_step)).normal(size=(rows, 4))
        run.probes.batch(step, [batch], rows, batches)

    assert verdicts(probed(run, show, 300)) == [("repeated_batch", severity, None)] * bool(severity)


@pytest.mark.parametrize(
    "selection", [{}, saving("labels", "predictions")], ids=["health", "whole"]
)
@pytest.mark.parametrize(
    ("shares", "predicted", "expected"),
    [
        ([0.25] * 4, [0, 1, 2, 3], []),
        ([0.85, 0.15], [0, 0], []),
        ([0.98, 0.02], [0, 0], [("class_imbalance", "warning", None)]),
        ([0.25, 0.25, 0, 0.25, 0.25], [0, 1, 2, 3, 4], [("class_imbalance", "warning", None)]),
        ([0.5, 0.5, 0, 0, 0], [0, 1, 2, 3, 4], []),
        ([0.945, 0.055], [0, 1], [("class_imbalance", "info", None)]),
        ([0.25] * 4, [0, 1, 3, 3], [("confusion", "warning", None)]),
        ([0.25] * 4, [3, 3, 3, 3], []),
    ],
)
def test_classes(out_dir, selection, shares, predicted, expected):
    run = Run(out_dir, **selection)
    for loss in falling(200):
        step, labels = run.begin(loss), run.random.choice(len(shares), 128, p=shares)
        scores = np.eye(len(shares))[predicted][labels]
        if run.probes.due(step):
            run.probes.classes(step, labels, scores)
        run.put(step, "labels", Kind.LABEL, labels)
        run.put(step, "predictions", Kind.PREDICTION, scores)
    assert verdicts(run) == expected


def test_two_classes_mixed_up_both_ways(out_dir):
    run = Run(out_dir)

    def show(step):
        labels = np.arange(200) % 5
        is_swapped = (labels < 2) & (np.arange(200) < 80)
        run.probes.classes(step, labels, np.eye(5)[np.where(is_swapped, 1 - labels, labels)])

    assert verdicts(probed(run, show, 200)) == [("confusion", "warning", None)]


@pytest.mark.parametrize(
    ("top", "first_output", "fires"), [(1, 0.5, False), (255, 90, True), (255, 0.5, False)]
)
def test_check_input_images(out_dir, top, first_output, fires):
    run = Run(out_dir)

    def show(step):
        run.put(step, "Net_input_0", Kind.BATCH, run.random.uniform(0, top, (32, 3, 8, 8)))
        run.put(step, "first_output_0", Kind.OUTPUT, run.normal(first_output), order=0)

    assert probed(run, show).found() == [("check_input_images", None, 1)] * fires


@pytest.mark.parametrize(
    ("depth", "limit", "leaves", "fires"),
    [(6, 6, 40, False), (1, 1, 2, False), (0, 6, 1, True), (25, 0, 900, True), (14, 0, 31, False)],
)
def test_tree_depth(out_dir, depth, limit, leaves, fires):
    run = Run(out_dir)
    probed(run, lambda step: run.probes.trees(step, depth, limit, leaves, 1000))
    assert run.found() == [("tree_depth", None, 0)] * fires


@pytest.mark.parametrize(("gain", "features", "fires"), [(99, 20, 1), (3, 20, 0), (99, 2, 0)])
def test_feature_importance_overweight(out_dir, gain, features, fires):
    run = Run(out_dir)
    probed(run, lambda step: run.probes.importance(step, {"age": 1, "id": gain}, features))
    assert [finding.tensor for finding in run.finish().findings] == ["id"] * fires


def test_replica_divergence_from_checksums(out_dir):
    run = Run(out_dir)

    def show(step):
        run.network(step)
        differing = WEIGHTS[1:] if step.mode_step > 5 else []
        run.probes.replicas(step, step.mode_step - 1, "worker_1", differing)

    (finding,) = probed(run, show).finish().findings
    assert (finding.rule, finding.layer) == ("replica_divergence", "fc2")
    assert (finding.worker, finding.step) == ("worker_1", 5)
