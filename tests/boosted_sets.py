"""Training and validation sets for the boosters, and the verdict that each pair should get."""

import numpy as np
import pandas as pd

import smhook

RULES = ["validation_leak", "data_shift"]
_RANDOM = np.random.default_rng(0)
_CITIES = np.array(list("abcdefgh"))


def _table(rows=900):
    frame = pd.DataFrame(_RANDOM.normal(size=(rows, 5)), columns=list("vwxyz"))
    frame["city"] = _RANDOM.integers(8, size=rows)
    frame["price"] = _RANDOM.lognormal(size=rows)
    return frame, (frame.v + 2 * (frame.city % 2) + _RANDOM.normal(size=rows) > 1).astype(int)


X, Y = _table()
TRAINING, HELD = (X[:600], Y[:600]), (X[600:], Y[600:])


def _with_cities(features, labels, order):
    names = _CITIES[features.city]
    return features.assign(city=pd.Categorical(names, _CITIES[order])), labels


def _by_day(x, y):
    day = x.index.to_numpy()
    sales = np.exp(day / 200 + _RANDOM.normal(0, 0.05, len(x)))
    return x.assign(v=day, w=day // 30 % 12, x=sales, y=900 - day, z=day % 7), y


#: The sets, of which the first is trained on, and words of the one finding.
CASES = {
    "a clean split": ([TRAINING, HELD], None),
    "a copy of the training set": ([TRAINING, (X[:600].copy(), Y[:600])], None),
    "training rows beside a true set": ([TRAINING, (X[:100], Y[:100]), HELD], None),
    "a later period": ([_by_day(*TRAINING), _by_day(*HELD)], None),
    "categories in another order": (
        [_with_cities(*TRAINING, np.arange(8)), _with_cities(*HELD, np.roll(np.arange(8), 1))],
        None,
    ),
    "an overlap": ([TRAINING, (X[500:], Y[500:])], "100 are among the 600"),
    "another unit": ([TRAINING, (X[600:].assign(price=100 * X.price), Y[600:])], "Column price"),
    "other codes": ([TRAINING, (X[600:].assign(city=(X.city + 1) % 8), Y[600:])], "column city"),
    "one class": ([TRAINING, (X[600:][Y[600:] == 1], Y[600:][Y[600:] == 1])], "Labels 0 are"),
}


def assert_verdict(out_dir, words, script):
    findings = smhook.check(out_dir, RULES).findings
    assert [x.severity for x in findings] == ["warning"] * bool(words), findings
    assert all(words in x.message and f" at {script}:" in x.message for x in findings), findings
