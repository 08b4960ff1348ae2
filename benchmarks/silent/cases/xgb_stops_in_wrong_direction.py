"""Fault: early stopping minimizes a score that should rise, so the first round counts as best.

Should say: round 0 was chosen as the best, though validation improved until the stop at round 150.
Report: https://github.com/dmlc/xgboost/issues/1226
"""

import xgboost as xgb
from _data import FIXED
from sklearn.datasets import make_classification
from sklearn.metrics import roc_auc_score

x, y = make_classification(5000, 20, n_informative=10, flip_y=0.03, random_state=0)
train, valid = xgb.DMatrix(x[:4000], y[:4000]), xgb.DMatrix(x[4000:], y[4000:])


def gini(predictions, data):
    return "gini", 2 * roc_auc_score(data.get_label(), predictions) - 1


booster = xgb.train(
    {"objective": "binary:logistic", "eta": 0.04, "max_depth": 3, "nthread": 1},
    train,
    200,
    evals=[(train, "train"), (valid, "valid")],
    custom_metric=gini,
    maximize=True if FIXED else None,
    early_stopping_rounds=150,
    verbose_eval=False,
)
best = booster.predict(valid, iteration_range=(0, booster.best_iteration + 1))
print(f"RESULT validation gini {gini(best, valid)[1]:.3f} at round {booster.best_iteration}")
