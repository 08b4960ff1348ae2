import lightgbm
import numpy as np
import pytest
from scipy import sparse

import smhook_lgb
from tests.boosted_sets import CASES, assert_verdict


def train(out_dir, sets):
    settings = {"objective": "binary", "verbose": -1, "num_threads": 1}
    sets = [lightgbm.Dataset(*each) for each in sets]
    with smhook_lgb.Hook(out_dir, strict=True) as hook:
        lightgbm.train(settings, sets[0], 2, valid_sets=sets, callbacks=[hook])


@pytest.mark.parametrize("name", CASES)
def test_validation_against_training(out_dir, name):
    train(out_dir, CASES[name][0])
    assert_verdict(out_dir, CASES[name][1], "test_sets.py")


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_a_large_set_is_sampled(out_dir, form):
    x = np.random.default_rng(0).normal(size=(20000, 4))
    train(out_dir, [(form(x[rows]), x[rows, 0] > 0) for rows in (slice(18000), slice(17000, None))])
    assert_verdict(out_dir, "Of 1024 validation examples 'valid_1'", "test_sets.py")
