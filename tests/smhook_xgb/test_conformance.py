import numpy as np
import xgboost

import smhook_xgb
from smhook.testing import Conformance, Driver
from smhook_xgb import auto
from tests.smhook_xgb.data import BINARY, RANDOM, cancer, train


class XGBoostDriver(Driver):
    hook_class, adapter = smhook_xgb.Hook, auto.adapter
    collections = ("predictions", "labels", "full_shap", "feature_importance")
    tolerance = 1e-6

    def __init__(self):
        self.data = cancer()
        self.booster = None
        self.history = {}
        self.options = {}

    def make_hook(self, out_dir, **arguments):
        train_data, validation_data = self.data
        return super().make_hook(
            out_dir, train_data=train_data, validation_data=validation_data, **arguments
        )

    def train(self, steps, hook=None):
        options = {"xgb_model": self.booster, "evals_result": self.history, **self.options}
        # Trees that never reach their limit are read on each of the first looks.
        params = BINARY | RANDOM | {"max_depth": 12}
        self.booster = train(params, self.data, steps, *filter(None, [hook]), **options)

    def reference(self, steps):
        self.train(steps)
        return [self.values_at(step) for step in range(steps)]

    def values_at(self, step):
        booster = self.booster[: step + 1]
        gains = booster.get_score(importance_type="gain")
        return {
            "validation-logloss": self.history["validation"]["logloss"][step],
            "predictions": booster.predict(self.data[1]),
            "labels": self.data[1].get_label(),
            "full_shap/f7": booster.predict(self.data[0], pred_contribs=True)[:, 7],
            **{f"feature_importance/gain/{x}": gains[x] / sum(gains.values()) for x in gains},
        }

    def poison(self):
        # A NaN gradient would not do: XGBoost answers it with a leaf of 0.
        self.options["obj"] = lambda scores, data: (np.ones_like(scores), scores * np.nan)

    def state(self):
        return [np.frombuffer(self.booster.save_raw("json"), np.uint8)]

    def patched_functions(self):
        return [(xgboost.callback.CallbackContainer, "__init__")]

    def attachments(self):
        return self.booster.attributes() if self.booster else {}, xgboost.train

    def reading_functions(self):
        names = ("predict", "get_score", "get_dump", "save_raw", "save_config", "__getitem__")
        return [(xgboost.Booster, name) for name in names]


class TestXGBoost(Conformance):
    driver = XGBoostDriver
