"""Fault: training rows are sparse, where a zero is missing, and validation rows are dense.

Should say: what is missing in training is 0 in validation, in most features, from round 0.
Report: https://github.com/dmlc/xgboost/issues/5960
"""

import numpy as np
import xgboost as xgb
from _data import FIXED
from scipy import sparse

rng = np.random.default_rng(0)
weights = rng.poisson(0.3, (5000, 20)) * rng.uniform(0.2, 1, (5000, 20))  # of words in texts
score = weights @ rng.normal(size=20) + rng.normal(0, 0.4, 5000)
x, y = sparse.csr_matrix(weights), (score > np.median(score)).astype(int)
valid = x[4000:] if FIXED else x[4000:].toarray()

model = xgb.XGBClassifier(n_estimators=200, learning_rate=0.1, max_depth=3, n_jobs=1)
model.fit(x[:4000], y[:4000], eval_set=[(x[:4000], y[:4000]), (valid, y[4000:])], verbose=False)
print(f"RESULT validation accuracy {model.score(valid, y[4000:]):.3f}")
