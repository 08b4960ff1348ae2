"""A booster whose objective has the wrong sign, and sound ones whose metric rises too."""

import lightgbm
import numpy as np
import pytest
import xgboost

import smhook
import smhook_lgb
import smhook_xgb

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 4))
Y = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=600)


def squared(sign):
    return lambda scores, data: (sign * (scores - data.get_label()), np.ones_like(scores))


def logistic(sign):
    def objective(scores, data):
        chances = 1 / (1 + np.exp(-scores.clip(-30, 30)))
        return sign * (chances - data.get_label()), chances * (1 - chances)

    return objective


def log_loss(scores, data):
    return "logloss", float(np.logaddexp(0, scores * (1 - 2 * data.get_label())).mean())


def with_xgboost(out_dir, objective, y, rate, rounds, sets):
    data = {"train": xgboost.DMatrix(X[:400], y[:400]), "valid": xgboost.DMatrix(X[400:], y[400:])}
    xgboost.train(
        {"eta": rate, "max_depth": 2, "nthread": 1, "disable_default_eval_metric": y.dtype == bool},
        *(data["train"], rounds),
        evals=[(data[name], name) for name in sets],
        obj=objective,
        custom_metric=log_loss if y.dtype == bool else None,
        callbacks=[smhook_xgb.Hook(out_dir, strict=True)],
        verbose_eval=False,
    )


def with_lightgbm(out_dir, objective, y, rate, rounds, sets, **more):
    data = {"train": lightgbm.Dataset(X[:400], y[:400])}
    data["valid"] = data["train"].create_valid(X[400:], y[400:])
    is_own = y.dtype == bool and callable(objective)
    settings = {"objective": objective, "metric": "None" if is_own else "l2", "eta": rate, **more}
    lightgbm.train(
        settings | {"num_leaves": 4, "num_threads": 1, "verbose": -1},
        *(data["train"], rounds, [data[name] for name in sets], sets),
        feval=(lambda *given: (*log_loss(*given), False)) if is_own else None,
        callbacks=[smhook_lgb.Hook(out_dir, strict=True)],
    )


@pytest.mark.parametrize("boost", [with_xgboost, with_lightgbm])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("objective", "y", "rate", "rounds", "sets"),
    [
        (squared, Y, 0.1, 60, ["train", "valid"]),
        (squared, Y, 0.01, 30, ["train"]),
        (squared, Y, 0.3, 20, ["valid"]),
        (logistic, Y > 0, 0.1, 40, ["train", "valid"]),
    ],
)
def test_the_wrong_sign_leads(out_dir, boost, sign, objective, y, rate, rounds, sets):
    boost(out_dir, objective(sign), y, rate, rounds, sets)
    findings = smhook.check(out_dir).findings
    assert [each.rule for each in findings] == ["loss_not_decreasing"] * (sign < 0)
    assert all("objective's gradient had the wrong sign" in each.message for each in findings)


def test_weights_on_a_rare_class_are_no_wrong_sign(out_dir):
    options = {"is_unbalance": True, "metric": "binary_logloss"}
    with_lightgbm(out_dir, "binary", Y > 3, 0.05, 30, ["valid"], **options)
    metric = smhook.create_trial(out_dir).tensor("valid-binary_logloss")
    assert metric.value(8) > metric.value(0)
    assert "loss_not_decreasing" not in {each.rule for each in smhook.check(out_dir).findings}
