import pytest
import xgboost

import smhook
import smhook_xgb
from tests.boosted_sets import CASES, HELD, RULES, TRAINING, assert_verdict


@pytest.mark.parametrize("is_estimator", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_validation_against_training(out_dir, name, is_estimator):
    sets, words = CASES[name]
    if name == "categories in another order" and not hasattr(xgboost.DMatrix, "get_categories"):
        pytest.skip("this release of XGBoost takes the codes as they are")
    with smhook_xgb.Hook(out_dir, strict=True) as hook:
        if is_estimator:
            options = {"enable_categorical": True, "n_jobs": 1, "callbacks": [hook]}
            xgboost.XGBClassifier(n_estimators=2, **options).fit(*sets[0], eval_set=sets, verbose=0)
        else:
            evals = [(xgboost.DMatrix(*x, enable_categorical=True), f"s{id(x)}") for x in sets]
            settings = {"objective": "binary:logistic", "nthread": 1}
            xgboost.train(settings, evals[0][0], 2, evals=evals, callbacks=[hook])
    assert_verdict(out_dir, words, "test_sets.py")


def test_quantized_sets_are_skipped(out_dir):
    training = xgboost.QuantileDMatrix(*TRAINING)
    evals = [(xgboost.QuantileDMatrix(*HELD, ref=training), "held")]
    with smhook_xgb.Hook(out_dir, strict=True) as hook:
        xgboost.train({"nthread": 1}, training, 2, evals=evals, callbacks=[hook])
    assert {each.rule for each in smhook.check(out_dir).skipped} >= set(RULES)
