"""The default rules on real trainings."""

import numpy as np
import pytest
from sklearn import datasets

import smhook
import smhook_lgb
from tests.smhook_lgb.data import QUIET, halves, train

BINARY = {"objective": "binary"}


def cancer():
    return datasets.load_breast_cancer(return_X_y=True)


def leaking():
    x, y = cancer()
    return np.c_[x, y], y


def noise():
    random = np.random.default_rng(0)
    return random.normal(size=(1200, 10)), random.integers(0, 2, 1200)


def skewed():
    """Leaf-wise trees follow its tail far down."""
    x = np.random.default_rng(0).normal(size=(12000, 6))
    return x, np.exp(x[:, :3].sum(axis=1) / 2) + x[:, 3] / 10


def diabetes():
    return datasets.load_diabetes(return_X_y=True)


def findings(out_dir, load, params):
    data = halves(*load())
    train(QUIET | params, data, 100, smhook_lgb.Hook(out_dir, validation_data=data[1], strict=True))
    return {finding.rule for finding in smhook.check(out_dir).findings}


@pytest.mark.parametrize(
    ("load", "params"),
    [(cancer, BINARY), (cancer, BINARY | {"num_leaves": 2}), (diabetes, {}), (skewed, {})],
)
def test_a_healthy_training_has_no_finding(out_dir, load, params):
    assert findings(out_dir, load, params) == set()


@pytest.mark.parametrize(
    ("load", "params", "rule"),
    [
        (leaking, BINARY, "feature_importance_overweight"),
        (noise, BINARY, "overfit"),
        (cancer, BINARY | {"min_split_gain": 1e6}, "tree_depth"),
        (diabetes, {"learning_rate": 1e-6}, "loss_not_decreasing"),
        (cancer, BINARY | {"learning_rate": 3}, "loss_not_decreasing"),
        (diabetes, {"learning_rate": 3}, "loss_spike"),
    ],
)
def test_a_planted_fault_is_named(out_dir, load, params, rule):
    assert findings(out_dir, load, params) == {rule}
