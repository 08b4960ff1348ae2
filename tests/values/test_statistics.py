import math

import numpy as np
import pytest

from smhook.values import statistics


def by_numpy(array):
    x = array.astype(np.float64).reshape(-1)
    expected = {"nans": np.isnan(x).sum(), "infs": np.isinf(x).sum(), "zeros": (x == 0).sum()}
    with np.errstate(all="ignore"):
        for prefix, v in (("", x), ("abs_", np.abs(x))):
            plain = {"min": v.min(), "max": v.max(), "mean": v.mean(), "std": v.std()}
            plain |= {"variance": v.var(), "sum": v.sum(), "prod": v.prod()}
            plain |= {"l1": np.abs(v).sum(), "l2": np.sqrt((v * v).sum())}
            expected |= {prefix + name: value for name, value in plain.items()}
    return expected


random = np.random.default_rng(0)
CASES = {
    "small": random.normal(size=(3, 4)).astype(np.float32),
    "several pieces, far from zero": (100 + 0.003 * random.normal(size=200_001)).astype(np.float32),
    "half, near its limit": np.full(70_000, 60_000, np.float16),
    "int8": np.array([-128, 127, 0], np.int8),
    "bool": np.array([True, False, True]),
    "nan": np.array([1, np.nan, 0]),
    "infinite": np.array([1, -np.inf, 2]),
    "nan in a late piece": np.append(np.ones(70_000), np.nan),
    "infinity in a late piece": np.append(np.ones(70_000), np.inf),
}


@pytest.mark.parametrize("case", CASES)
def test_every_statistic_equals_numpy_in_float64(case):
    measured = dict(
        zip(statistics.ALL, statistics.measure(CASES[case], statistics.ALL), strict=True)
    )
    assert measured == pytest.approx(by_numpy(CASES[case]), rel=1e-9, nan_ok=True)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_squares_beyond_float64_do_not_spoil_norm_and_spread(scale):
    l2, std = statistics.measure(np.array([3.0, -4.0]) * scale, ["l2", "std"])
    assert (l2 / scale, std / scale) == pytest.approx((5, 3.5))


def test_empty():
    l2, total, mean = statistics.measure(np.empty((0, 3)), ["l2", "sum", "mean"])
    assert (l2, total) == (0, 0) and math.isnan(mean)


def test_complex_values_count_by_magnitude():
    assert statistics.measure(np.array([3 + 4j, 0]), ["max", "l2", "zeros"]) == [5, 5, 1]
