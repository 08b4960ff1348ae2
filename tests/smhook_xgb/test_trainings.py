"""Each fit from scratch is a training, and a script's verdict covers them all."""

import json

import smhook
import smhook_xgb
from tests.helpers import run_cli
from tests.smhook_xgb.data import BINARY, cancer, train

SWEEP = """
import numpy as np, xgboost

random = np.random.default_rng(0)
x = random.normal(size=(1200, 10))
y = (x[:, 0] + x[:, 1] + 2 * random.normal(size=1200) > 0).astype(int)
data, held_out = xgboost.DMatrix(x[:600], y[:600]), xgboost.DMatrix(x[600:], y[600:])
for depth, eta in ((8, 0.9), (1, 0.05)):
    settings = {"objective": "binary:logistic", "max_depth": depth, "eta": eta, "nthread": 1}
    sets = [(data, "train"), (held_out, "validation")]
    xgboost.train(settings, data, 60, evals=sets, verbose_eval=False)
"""


def test_a_trial_that_overfits_is_named_though_the_last_is_sound(tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    done = run_cli("run", "--out-dir", "run", "sweep.py", cwd=tmp_path)
    assert "of training 0" in done.stderr and "of training 1" not in done.stderr
    rows = json.loads(run_cli("inspect", "--json", tmp_path / "run").stdout)["trainings"]
    assert [row["differs_in"]["max_depth"] for row in rows] == [8, 1]
    assert [row["verdict"][:4] for row in rows] == ["over", "no f"]


def test_a_script_that_fails_after_its_fits_has_failed(tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP + "open('absent/model.json', 'w')")
    done = run_cli("run", "--out-dir", "run", "sweep.py", cwd=tmp_path)
    assert "error: job_failed at TRAIN step 59 of training 1" in done.stderr


def test_a_continued_booster_stays_in_its_training(out_dir):
    hook = smhook_xgb.Hook(out_dir)
    train(BINARY, cancer(), 9, hook)
    train(BINARY, cancer(), 3, hook, xgb_model=train(BINARY, cancer(), 4, hook))
    trial = smhook.create_trial(out_dir)
    assert [each.attempts for each in trial.trainings()] == [[0], [1, 2]]
    assert trial.steps() == list(range(7))


def test_fits_that_run_at_once_on_threads_are_all_recorded(tmp_path):
    threads = """
import concurrent.futures, threading

class Together(xgboost.callback.TrainingCallback):
    barrier = threading.Barrier(2)

    def after_iteration(self, model, epoch, evals_log):
        self.barrier.wait(60)

def fit(depth):
    data = xgboost.DMatrix(x, y)
    xgboost.train({"max_depth": depth}, data, 9, evals=[(data, "train")], callbacks=[Together()])

list(concurrent.futures.ThreadPoolExecutor(2).map(fit, (2, 3)))
"""
    (tmp_path / "sweep.py").write_text(SWEEP + threads)
    run_cli("run", "--out-dir", "run", "sweep.py", cwd=tmp_path)
    rows = json.loads(run_cli("inspect", "--json", tmp_path / "run").stdout)["trainings"]
    assert [(row["steps"], row["status"]) for row in rows[2:]] == [(9, "finished")] * 2
