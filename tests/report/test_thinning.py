import base64

import numpy as np
import pytest

from smhook.report.thinning import MISSING, bucket_starts, pack, points_to_keep, standouts


@pytest.mark.parametrize("length", [101, 1000, 99_999])
def test_a_thinned_curve_keeps_its_ends_spikes_and_nans(length):
    values = np.random.default_rng(0).normal(size=length)
    spike, dip, nan = length // 3, length // 3 + 1, length // 3 + 2
    values[[spike, dip, nan]] = 50, -50, np.nan
    kept = points_to_keep(values, 100).tolist()
    assert {0, spike, dip, nan, length - 1} <= set(kept)
    assert len(kept) <= 103 and kept == sorted(kept)


def test_a_bucket_shows_what_stands_out():
    values = np.array([1, 1, 9, 5, -3, 5, 1, np.nan, 1, 1, 1, -np.inf, 7, 7, 7, 99, 2, 2])
    known = np.array([True] * 12 + [False] * 4 + [True] * 2)
    thinned = standouts(values, known, bucket_starts(18, 6))
    np.testing.assert_array_equal(thinned, [9, -3, np.nan, -np.inf, MISSING, 2])


def test_packing_keeps_large_values_finite_and_apart_from_missing():
    packed = np.frombuffer(base64.b64decode(pack(np.array([-1e300, MISSING, np.inf]))), "<f4")
    assert MISSING < packed[0] < -1e38
    assert packed[1:].tolist() == [MISSING, np.inf]
