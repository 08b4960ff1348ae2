"""XGBoost and LightGBM."""

import lightgbm as lgb
import numpy as np
import xgboost as xgb
from sklearn import datasets, metrics, model_selection

from benchmarks.sound.data import SEED, digits, learnt, split


def xgboost_with_early_stopping():
    """The native interface on two classes, with a watch list and subsampling."""
    x, y, x_val, y_val = split(*datasets.make_classification(8000, n_informative=8, flip_y=0.1))
    train, val = xgb.DMatrix(x, y), xgb.DMatrix(x_val, y_val)
    options = {"objective": "binary:logistic", "eta": 0.03, "max_depth": 4, "subsample": 0.8}
    watched = [(train, "train"), (val, "valid")]
    model = xgb.train(options | {"seed": SEED}, train, 800, evals=watched, early_stopping_rounds=20)
    assert learnt(np.mean((model[: model.best_iteration + 1].predict(val) > 0.5) != y_val), 0.3)


def xgboost_regressor():
    """A fixed number of shallow trees on a table with missing values."""
    x, y = datasets.make_friedman1(5000, noise=1)
    x, y, x_val, y_val = split(np.where(np.random.rand(*x.shape) < 0.03, np.nan, x), y)
    model = xgb.XGBRegressor(n_estimators=300, learning_rate=0.05, max_depth=3, random_state=SEED)
    model.fit(x, y, eval_set=[(x_val, y_val)], verbose=50)
    assert learnt(metrics.mean_squared_error(y_val, model.predict(x_val)), y_val.var() / 2)


def xgboost_ten_classes():
    """The scikit-learn interface on digits, with sampled columns and two metrics."""
    x, y, x_val, y_val = digits(64)
    options = {"max_depth": 3, "learning_rate": 0.05, "colsample_bytree": 0.5, "random_state": SEED}
    stopping = {"early_stopping_rounds": 10, "eval_metric": ["merror", "mlogloss"]}
    model = xgb.XGBClassifier(n_estimators=400, **options, **stopping)
    model.fit(x, y, eval_set=[(x, y), (x_val, y_val)], verbose=50)
    assert learnt(1 - model.score(x_val, y_val), 0.15)


def lightgbm_out_of_fold():
    """Three folds with a categorical column, each stopped early, scored out of fold."""
    x, y = datasets.make_friedman1(6000, noise=2)
    x[:, 9] = shops = np.random.randint(20, size=len(x))
    y, predictions = y + 2 * np.random.randn(20)[shops], np.zeros(len(x))
    options = {"objective": "regression", "learning_rate": 0.03, "num_leaves": 15, "seed": SEED}
    for train, val in model_selection.KFold(3, shuffle=True).split(x):
        rows = lgb.Dataset(x[train], y[train], categorical_feature=[9])
        watched = [rows, rows.create_valid(x[val], y[val])]
        model = lgb.train(options, rows, 500, watched, callbacks=[lgb.early_stopping(30)])
        predictions[val] = model.predict(x[val])
    assert learnt(metrics.mean_squared_error(y, predictions), y.var() / 2)


def lightgbm_ranker():
    """LambdaRank on queries of twenty documents, split by query."""
    x, relevance = datasets.make_friedman1(10000, noise=2)
    y, queries = np.digitize(relevance, [14, 18, 22]), [20] * 400
    options = {"objective": "lambdarank", "learning_rate": 0.03, "num_leaves": 7, "seed": SEED}
    train = lgb.Dataset(x[:8000], y[:8000], group=queries)
    val = train.create_valid(x[8000:], y[8000:], group=queries[:100])
    model = lgb.train(
        options | {"eval_at": [10]}, train, 400, [val], callbacks=[lgb.early_stopping(50)]
    )
    scores = model.predict(x[8000:]).reshape(-1, 20)
    assert learnt(1 - metrics.ndcg_score(y[8000:].reshape(-1, 20), scores, k=10), 0.2)
