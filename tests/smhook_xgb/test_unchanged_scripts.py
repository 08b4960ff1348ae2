import re
from pathlib import Path

import pytest
import xgboost
from xgboost.callback import CallbackContainer

import smhook
from smhook_xgb import Hook
from smhook_xgb.auto import adapter
from tests.helpers import run_cli, run_python
from tests.smhook_xgb.data import BINARY, cancer, train

EXAMPLE = Path(__file__).parents[2] / "examples" / "xgboost_breast_cancer.py"
SCRIPT = """
import sys
from sklearn.datasets import load_wine
from xgboost import XGBClassifier
x, y = load_wine(return_X_y=True)
XGBClassifier(n_estimators=4).fit(x, y, eval_set=[(x, y)], verbose=False)
print(sys.argv[1:])
"""


@pytest.fixture
def attached(out_dir):
    plain_init = CallbackContainer.__init__
    with Hook(out_dir, strict=True) as hook:
        undo = adapter.auto_attach(lambda hook_class: hook)
        yield
        undo()
    assert CallbackContainer.__init__ is plain_init


def test_train_cv_and_estimators_are_each_an_attempt(out_dir, attached):
    data = cancer()
    train(BINARY, data, 1)
    xgboost.cv(BINARY, data[0], 2)
    model = xgboost.XGBRegressor(n_estimators=3).fit(data[0].get_data(), data[0].get_label())
    steps = [smhook.create_trial(out_dir, attempt=n).steps() for n in range(3)]
    assert steps == [[0], [0, 1], [0, 1, 2]]
    assert model.callbacks is None


def test_a_fit_with_its_own_hook_is_left_alone(out_dir, tmp_path, attached):
    train(BINARY, cancer(), 3, Hook(tmp_path / "own"))
    train(BINARY, cancer(), 2)
    trial = smhook.create_trial(out_dir)
    assert (len(trial.attempts()), trial.steps()) == (1, [0, 1])


def test_undoing_leaves_a_later_patch_by_another_library(out_dir, monkeypatch):
    monkeypatch.setattr(CallbackContainer, "__init__", CallbackContainer.__init__)
    undo = adapter.auto_attach(lambda hook_class: hook_class(out_dir))
    calls, ours = [], CallbackContainer.__init__

    def theirs(*arguments, **options):
        calls.append(arguments)
        ours(*arguments, **options)

    CallbackContainer.__init__ = theirs
    undo()
    train(BINARY, cancer(), 2)
    assert len(calls) == 1
    assert not Path(out_dir).exists()


def test_smhook_run(out_dir, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_cli("run", "--out-dir", out_dir, tmp_path / "train.py", "--fast")
    assert (result.returncode, result.stdout) == (0, "['--fast']\n"), result.stderr
    assert smhook.create_trial(out_dir).tensor("validation_0-mlogloss").steps() == [0, 1, 2, 3]


def test_the_example(out_dir):
    result = run_python(EXAMPLE.read_text(), out_dir)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: (\S+)", result.stdout)[1]) > 0.93
    assert "full_shap/worst" in result.stdout
    assert smhook.check(out_dir).findings == []
