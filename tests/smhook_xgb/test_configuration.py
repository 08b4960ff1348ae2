import numpy as np
import xgboost

import smhook_xgb
from tests.smdebug_runs import SAMPLES


def test_the_sample_saves_exactly_the_steps_that_it_describes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = SAMPLES / "configs" / "debughookconfig_xgboost.json"
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(sample))
    features = np.random.default_rng(0).normal(size=(40, 2))
    data = xgboost.DMatrix(features, features.sum(axis=1))
    with smhook_xgb.get_hook() as hook:
        hook.train_data = data
        options = {"evals": [(data, "train")], "callbacks": [hook], "verbose_eval": False}
        xgboost.train({"nthread": 1, "max_depth": 2}, data, 52, **options)
    trial = smhook_xgb.create_trial("debug-output/tensors")
    saved = {
        name: trial.tensor(trial.tensor_names(collection=name)[0]).steps()
        for name in ("metrics", "feature_importance", "average_shap", "trees")
    }
    assert saved == {
        "metrics": list(range(52)),
        "feature_importance": list(range(0, 52, 5)),
        "average_shap": [25, 50],
        "trees": list(range(0, 52, 10)),
    }
