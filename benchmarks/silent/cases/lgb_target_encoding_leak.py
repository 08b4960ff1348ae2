"""Fault: a rare category is encoded by its mean label, which includes the row's own.

Should say: feature `customer` gives the label away in training and not in validation, from round 0.
Report: https://github.com/jeongyoonlee/Kaggler/issues/35
"""

import lightgbm as lgb
import numpy as np
from _data import FIXED
from sklearn.datasets import make_classification
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import TargetEncoder

x, y = make_classification(6000, 10, n_informative=6, flip_y=0.1, class_sep=0.8, random_state=0)
customers = np.random.default_rng(0).integers(3000, size=(6000, 1))
encoder = TargetEncoder(smooth=1.0)
encoded = encoder.fit_transform(customers[:5000], y[:5000])  # out of fold
if not FIXED:
    encoded = encoder.transform(customers[:5000])
x = np.hstack([x, np.vstack([encoded, encoder.transform(customers[5000:])])])

names = [*(f"x{index}" for index in range(10)), "customer"]
train = lgb.Dataset(x[:5000], y[:5000], feature_name=names)
valid = lgb.Dataset(x[5000:], y[5000:], reference=train)
parameters = {"objective": "binary", "learning_rate": 0.05, "num_leaves": 8, "num_threads": 1}
booster = lgb.train(parameters | {"verbose": -1}, train, 150, [train, valid], ["train", "valid"])
print(f"RESULT validation AUC {roc_auc_score(y[5000:], booster.predict(x[5000:])):.3f}")
