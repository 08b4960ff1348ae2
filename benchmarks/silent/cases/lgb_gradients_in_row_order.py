"""Fault: a multiclass objective flattens its gradients by row, and LightGBM reads them by class.

Should say: the custom objective's gradients do not lower the training loss, from round 0.
Report: https://github.com/lightgbm-org/LightGBM/issues/4981
"""

import lightgbm as lgb
import numpy as np
from _data import FIXED
from scipy.special import softmax
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss

x, y = make_classification(4000, 12, n_informative=8, n_classes=3, random_state=0)


def objective(scores, data):
    probabilities, order = softmax(scores, axis=1), "F" if FIXED else "C"
    gradients = probabilities - np.eye(3)[data.get_label().astype(int)]
    return gradients.ravel(order), (2 * probabilities * (1 - probabilities)).ravel(order)


def metric(scores, data):
    return "logloss", log_loss(data.get_label(), softmax(scores, axis=1)), False


train = lgb.Dataset(x[:3200], y[:3200])
valid = lgb.Dataset(x[3200:], y[3200:], reference=train)
parameters = {"objective": objective, "num_class": 3, "metric": "None", "learning_rate": 0.05}
parameters |= {"num_leaves": 8, "num_threads": 1, "verbose": -1}
booster = lgb.train(parameters, train, 150, [train, valid], ["train", "valid"], metric)
print(f"RESULT validation accuracy {(booster.predict(x[3200:]).argmax(1) == y[3200:]).mean():.3f}")
