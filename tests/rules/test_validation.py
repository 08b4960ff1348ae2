"""Validation against training, on made-up inputs."""

import numpy as np
import pytest

from tests.rules.helpers import EVAL, Run, falling, skipped

RULES = ["validation_leak", "data_shift", "overfit"]
RANDOM = np.random.default_rng(1)
X = RANDOM.normal(size=(1000, 12))
PIXELS = RANDOM.random((1000, 3, 6, 6)) * (RANDOM.random((1000, 3, 6, 6)) < 0.4)
LABELS = RANDOM.integers(4, size=1000)


def fit(out_dir, training, *sets, augment=lambda x: x, shuffles=True, epochs=4, **known):
    """A set is inputs, or inputs with labels and predictions."""
    run, random = Run(out_dir, rules=RULES, strict=True), np.random.default_rng(0)
    losses = iter(falling(2000))

    def show(step, parts, rows, change=lambda x: x):
        if run.probes.due(step):
            run.probes.validation(step, [change(parts[0][rows])], **known)
            if parts[1:]:
                run.probes.labels(step, parts[1][rows])
                run.probes.classes(step, parts[1][rows], np.eye(4)[parts[-1][rows]])

    training, *sets = (x if isinstance(x, tuple) else (x,) for x in (training, *sets))
    for _ in range(epochs):
        order = (random.permutation if shuffles else np.arange)(len(training[0]))
        for rows in np.split(order, range(32, len(order), 32)):
            show(run.begin(next(losses)), training, rows, augment)
        for each in sets:
            for start in range(0, len(each[0]), 64):
                show(run.begin(0.5, EVAL), each, slice(start, start + 64))
    return run.finish()


def said(result):
    return [(x.rule, x.severity) for x in result.findings]


def series(values, width=12):
    return np.lib.stride_tricks.sliding_window_view(values, width)


def test_a_clean_split_passes(out_dir):
    assert fit(out_dir, X[:800], X[800:]).passed[:2] == RULES[:2]


@pytest.mark.parametrize(
    ("held", "known"),
    [
        (X[:200], {}),
        (X[RANDOM.permutation(np.arange(700, 1000))], {}),
        (X[700:], {"batches": 5}),
        (X[700:], {"is_declared": True}),
    ],
)
def test_validation_that_is_trained_on(out_dir, held, known):
    assert said(fit(out_dir, X[:800], held, **known)) == [("validation_leak", "warning")]


def test_oversampling_before_the_split(out_dir):
    rows = RANDOM.permutation([*range(600), *RANDOM.integers(600, 700, size=500)])
    result = fit(out_dir, X[rows[:850]], X[rows[850:]])
    assert said(result) == [("validation_leak", "warning")]


@pytest.mark.parametrize("watched", [100, 800])
@pytest.mark.parametrize("known", [{}, {"batches": 2}])
def test_the_training_set_beside_a_true_validation(out_dir, watched, known):
    result = fit(out_dir, X[:800], X[:watched], X[800:], **known)
    assert said(result) == [] and "beside another set" in skipped(result)["validation_leak"]


def test_the_training_set_alone_may_be_meant(out_dir):
    assert said(fit(out_dir, X[:600], X[:600])) == [("validation_leak", "info")]


@pytest.mark.parametrize(
    "inputs",
    [
        RANDOM.integers(10, size=(1000, 3)),
        np.eye(30)[RANDOM.integers(30, size=(1000, 2))],
        (RANDOM.integers(1500, size=(1000, 1)) + np.arange(24)) % 1500,
        series(np.sin(np.arange(1011) * np.pi / 75) + 2),
    ],
    ids=["digits of a sum", "one-hot pairs", "counting", "a wave"],
)
def test_examples_that_meet_by_chance(out_dir, inputs):
    result = fit(out_dir, inputs[:800], inputs[800:])
    assert said(result) == [] and "validation_leak" in skipped(result)


def test_augmentation_hides_an_overlap_so_the_rule_is_skipped(out_dir):
    result = fit(out_dir, X[:800], X[:200], augment=lambda x: x + RANDOM.normal(0, 0.1, x.shape))
    assert skipped(result)["validation_leak"].startswith("no data")


@pytest.mark.parametrize(
    ("training", "held", "words"),
    [
        (PIXELS, 255 * PIXELS, "mean of 5"),
        (255 * PIXELS, PIXELS, "mean of 0.2"),
        (2 * PIXELS - 1, PIXELS, "mean of 0.2"),
        (PIXELS, (PIXELS - 0.2) / 0.3, "deviation of 1"),
        (X, X * 3 + np.arange(12) * 5, "mean of 27"),
        (X, X * np.where(np.arange(12) == 4, 100, 1), "Column 4"),
        (
            series(np.arange(1011.0) / 300 - 1.7),
            series(np.arange(1011.0) + 500),
            "mean of 1.34e+03",
        ),
    ],
)
def test_another_scale(out_dir, training, held, words):
    (finding,) = fit(out_dir, training[:800], held[800:]).findings
    assert (finding.rule, finding.severity) == ("data_shift", "warning")
    assert words in finding.message


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x + RANDOM.normal(0, 0.01, x.shape),
        lambda x: x + RANDOM.normal(0, 0.5, x.shape),
        lambda x: x * (RANDOM.random(x.shape) < 0.25),
        lambda x: (x + x[::-1]) / 2,
        lambda x: x * RANDOM.uniform(0.5, 1.5) + RANDOM.uniform(-0.2, 0.2),
        lambda x: x[..., 1:5, 1:5],
    ],
    ids=["faint noise", "noise", "masks", "mixup", "jitter", "crops"],
)
def test_augmentation_in_training_alone(out_dir, augment):
    assert said(fit(out_dir, PIXELS[:800], PIXELS[800:], augment=augment)) == []


@pytest.mark.parametrize("shuffles", [True, False])
@pytest.mark.parametrize(
    "values",
    [
        np.arange(1011) / 50 + RANDOM.normal(size=1011),
        np.exp(np.arange(1011) / 250 + RANDOM.normal(0, 0.02, 1011)),
        RANDOM.normal(size=1011).cumsum(),
        RANDOM.normal(size=1011) * np.where(np.arange(1011) > 800, 2.5, 1),
    ],
    ids=["trend", "growth", "walk", "volatility"],
)
def test_a_later_period(out_dir, values, shuffles):
    windows = series((values - values[:800].mean()) / values[:800].std())
    result = fit(out_dir, windows[:788], windows[800:], shuffles=shuffles)
    assert said(result) == [] and "data_shift" in result.passed


def test_a_corrupted_set_beside_a_true_validation(out_dir):
    assert said(fit(out_dir, X[:800], 10 * X[800:900], X[900:])) == []


def split(labels, held_labels=None, predicted=None):
    held = labels[800:] if held_labels is None else held_labels[800:]
    return (X[:800], labels[:800]), (
        X[800:],
        held,
        labels[800:] if predicted is None else predicted,
    )


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        (split(np.r_[LABELS[:800] % 3, [3] * 200]), "Labels 3 are 100%"),
        (split(np.r_[LABELS[:800], [3] * 200]), "Labels 0, 1, 2 are 7"),
        (split(LABELS, (LABELS + 1) % 4), "0 for 3, 1 for 0"),
    ],
)
def test_other_classes(out_dir, sets, words):
    (finding,) = fit(out_dir, *sets).findings
    assert finding.rule == "data_shift" and words in finding.message


@pytest.mark.parametrize(
    ("sets", "shuffles"),
    [
        (split(np.r_[LABELS[:800], np.sort(LABELS[800:])]), True),
        (split(np.r_[np.sort(LABELS[:800]), LABELS[800:]]), False),
        (split(np.r_[RANDOM.choice(4, 800, p=[0.9, 0.09, 0.01, 0]), LABELS[800:]]), True),
        (split(LABELS, predicted=np.zeros(200, int)), True),
    ],
    ids=["sorted validation", "sorted training", "a long tail", "a poor model"],
)
def test_classes_that_only_look_different(out_dir, sets, shuffles):
    assert said(fit(out_dir, *sets, shuffles=shuffles)) == []


@pytest.mark.parametrize("is_recoded", [True, False])
def test_category_codes(out_dir, is_recoded):
    codes = RANDOM.integers(8, size=1000)
    labels = np.where(RANDOM.random(1000) < 0.8, codes % 4, LABELS)
    given = np.r_[codes[:800], (codes[800:] + is_recoded) % 8]
    inputs = np.c_[X[:, :3], given]
    result = fit(out_dir, (inputs[:800], labels[:800]), (inputs[800:], labels[800:]))
    assert said(result) == [("data_shift", "warning")] * is_recoded
    assert all("column 3" in each.message for each in result.findings)


def labelled(out_dir, labels):
    run = Run(out_dir, rules=["sorted_classes"], strict=True)
    for batch, loss in zip(labels.reshape(-1, 16), falling(2000), strict=False):
        if run.probes.due(step := run.begin(loss)):
            run.probes.classes(step, batch, np.eye(4)[batch])
    return run.finish()


@pytest.mark.parametrize("each", [72, 800])
def test_data_that_is_sorted_by_class(out_dir, each):
    (finding,) = labelled(out_dir, np.arange(4).repeat(each)).findings
    assert (finding.rule, finding.step) == ("sorted_classes", 0)
    assert "first 0, then 1" in finding.message


@pytest.mark.parametrize(
    "labels",
    [
        RANDOM.integers(4, size=3200),
        1 * (RANDOM.random(3200) < 0.02),
        np.tile([0, 1], 100).repeat(16),
        RANDOM.integers(4, size=200).repeat(16),
        RANDOM.integers(2, size=3200) + np.repeat([0, 2], 1600),
    ],
    ids=["shuffled", "a rare class", "in turns", "patches of one image", "a task after a task"],
)
def test_batches_of_few_classes_that_are_not_sorted(out_dir, labels):
    assert "sorted_classes" not in dict(said(labelled(out_dir, labels)))


@pytest.mark.filterwarnings("error")
def test_a_validation_of_one_example_prints_nothing(out_dir):
    assert said(fit(out_dir, X[:800], X[800:801])) == []
