"""Boosted trees on the Wisconsin breast cancer data, and what the run says about them.

python examples/xgboost_breast_cancer.py [OUT_DIR]
"""

import sys

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

import smhook
import smhook_xgb

out_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/xgboost"
features, labels = load_breast_cancer(return_X_y=True, as_frame=True)
x_train, x_test, y_train, y_test = train_test_split(features, labels, random_state=0)

hook = smhook_xgb.Hook(out_dir, include_collections=["full_shap"], train_data=(x_train, y_train))
model = XGBClassifier(
    n_estimators=200, max_depth=3, learning_rate=0.1, early_stopping_rounds=5, callbacks=[hook]
)
model.fit(x_train, y_train, eval_set=[(x_train, y_train), (x_test, y_test)], verbose=False)
print(f"accuracy: {model.score(x_test, y_test):.3f}")

trial = smhook.create_trial(out_dir)
rounds, losses = trial.tensor("validation_1-logloss").series()
print(f"validation loss: {losses.min():.3f} at round {rounds[losses.argmin()]}")

shap = [trial.tensor(name) for name in trial.tensor_names(collection="full_shap")]
last = shap[0].steps()[-1]
effects = {each.name: abs(each.value(last)).mean() for each in shap}
for name in sorted(effects, key=effects.get, reverse=True)[:3]:
    print(f"{name}: mean magnitude {effects[name]:.2f} at round {last}")
print(smhook.check(trial))
