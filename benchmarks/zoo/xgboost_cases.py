"""The zoo's XGBoost trainings."""

from functools import partial

import numpy as np
import xgboost

import smhook_xgb
from benchmarks.zoo import data as datasets
from benchmarks.zoo.case import fault, healthy

_OBJECTIVES = {
    "breast_cancer": {"objective": "binary:logistic"},
    "digits": {"objective": "multi:softprob", "num_class": 10},
    "wine": {"objective": "multi:softprob", "num_class": 3},
    "diabetes": {"objective": "reg:squarederror"},
}


def boost(out_dir, seed, dataset="breast_cancer", change=None, rounds=60, **parameters):
    data = datasets.load(dataset, seed, raw=True)
    data = change(data) if change else data
    train, test = xgboost.DMatrix(*data[:2]), xgboost.DMatrix(*data[2:])
    with smhook_xgb.Hook(out_dir, train_data=train) as hook:
        xgboost.train(
            {**_OBJECTIVES[dataset], "seed": seed, "nthread": 1, **parameters},
            train,
            rounds,
            evals=[(train, "train"), (test, "validation")],
            callbacks=[hook],
            verbose_eval=False,
        )


def with_a_leak(data):
    noise = np.random.default_rng(0).normal
    x, x_test = (np.c_[x, y + noise(0, 0.1, len(y))] for x, y in (data[:2], data[2:]))
    return data._replace(x=x, x_test=x_test)


def with_noisy_labels(data):
    flip = np.random.default_rng(0).random
    y, y_test = (np.where(flip(len(y)) < 0.3, 1 - y, y) for y in (data.y, data.y_test))
    return data._replace(y=y, y_test=y_test)


ok, bad = partial(healthy, train=boost), partial(fault, train=boost)

CASES = [
    ok("binary"),
    ok("stumps", max_depth=1),
    ok("small_steps", eta=0.02, subsample=0.7, rounds=150),
    ok("multiclass", dataset="digits", rounds=15, max_depth=4),
    ok("easy_classes", dataset="wine"),
    ok("regression", dataset="diabetes", max_depth=3, eta=0.1),
    bad("leak", "feature_importance_overweight", change=with_a_leak),
    bad("no_splits", "tree_depth", gamma=1e4),
    bad("unbounded_depth", "tree_depth", dataset="diabetes", max_depth=0, rounds=20, reg_lambda=0),
    bad("memorises_noise", "overfit", change=with_noisy_labels, rounds=100),
    bad("rate_too_low", "loss_not_decreasing", eta=1e-5),
]
