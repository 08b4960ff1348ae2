import smhook
from tests.helpers import run_cli

SCRIPT = """
import pickle
import lightgbm
from lightgbm import Dataset, cv, train
from sklearn.datasets import load_diabetes

x, y = load_diabetes(return_X_y=True)
params, data = {"verbose": -1, "num_threads": 1}, Dataset(x, y)
pickle.loads(pickle.dumps(train))(params, data, 1, [data])
cv(params, Dataset(x, y), 2, stratified=False)
lightgbm.LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1).fit(x, y)
"""


def test_train_cv_and_estimators_are_each_an_attempt_under_smhook_run(out_dir, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_cli("run", "--out-dir", out_dir, tmp_path / "train.py")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    steps = [smhook.create_trial(out_dir, attempt=n).steps() for n in range(3)]
    assert steps == [[0], [0, 1], [0, 1, 2]]
