import lightgbm
import numpy as np
from lightgbm.callback import EarlyStopException

import smhook_lgb
from smhook.testing import Conformance, Driver
from smhook_lgb import auto
from tests.smhook_lgb.data import BINARY, RANDOM, cancer, train


class LightGBMDriver(Driver):
    hook_class, adapter = smhook_lgb.Hook, auto.adapter
    collections = ("predictions", "labels", "full_shap", "feature_importance")
    tolerance = 1e-5

    def __init__(self):
        self.data = cancer()
        self.booster = None
        self.history = {}
        self.params, self.options = BINARY | RANDOM, {}

    def make_hook(self, out_dir, **arguments):
        train_data, validation_data = self.data
        return super().make_hook(
            out_dir, train_data=train_data, validation_data=validation_data, **arguments
        )

    def train(self, steps, hook=None):
        callbacks = filter(None, [lightgbm.record_evaluation(self.history), hook])
        options = {"init_model": self.booster, **self.options}
        self.booster = train(self.params, self.data, steps, *callbacks, **options)

    def reference(self, steps):
        self.train(steps)
        return [self.values_at(step) for step in range(steps)]

    def values_at(self, step):
        booster, rounds = self.booster, step + 1
        gains = booster.feature_importance("gain", rounds)
        shares = {i: gains[i] / gains.sum() for i in np.flatnonzero(gains)}
        shap = booster.predict(self.data[0][0], num_iteration=rounds, pred_contrib=True)
        return {
            "held-binary_logloss": self.history["held"]["binary_logloss"][step],
            "predictions": booster.predict(self.data[1][0], num_iteration=rounds),
            "labels": self.data[1][1],
            "full_shap/Column_7": shap[:, 7],
            **{f"feature_importance/total_gain/Column_{i}": x for i, x in shares.items()},
        }

    def poison(self):
        # LightGBM's own metrics clip what they are given, and stay finite.
        self.params["metric"] = "None"
        self.options["feval"] = lambda scores, data: ("own_loss", np.nan, False)

    def state(self):
        return [np.frombuffer(self.booster.model_to_string().encode(), np.uint8)]

    def patched_functions(self):
        return [(lightgbm, "train"), (lightgbm, "cv")]

    def attachments(self):
        return EarlyStopException.__init__, lightgbm.train

    def reading_functions(self):
        names = ("predict", "feature_importance", "dump_model", "model_to_string")
        return [(lightgbm.Booster, name) for name in names]


class TestLightGBM(Conformance):
    driver = LightGBMDriver
