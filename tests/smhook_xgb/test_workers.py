"""Two real workers and a tracker, on loopback."""

import json
import subprocess
import sys

import pytest
from xgboost.tracker import RabitTracker

import smhook
from tests.helpers import notices
from tests.smhook_xgb.data import curve

WORKER = """
import json, sys, time, zlib
from pathlib import Path
import numpy as np, xgboost
import smhook_xgb
from smhook.job import stopping
from smhook.exceptions import ConfigError
from tests.smhook_xgb.data import ObjectsToRoundFour

tracker, out_dir = json.loads(sys.argv[1]), sys.argv[2]
made_early = smhook_xgb.Hook(f"{out_dir}-early", strict=True)

class EditToStop(xgboost.callback.TrainingCallback):
    def __init__(self, hook, file):
        self.hook, self.file = hook, file

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 0:
            self.file.write_text('on_finding = "stop" # edited')
        if epoch < 3 and not self.hook.recorder.settings.may_stop:
            time.sleep(1.1)

with xgboost.collective.CommunicatorContext(**tracker):
    rank = xgboost.collective.get_rank()
    x = np.random.default_rng(rank).normal(size=(200, 3))
    data = xgboost.DMatrix(x, x[:, 0] + x[:, 1] ** 2)

    def train(hook, rounds=12, *more):
        history = {}
        booster = xgboost.train(
            {"nthread": 1, "max_depth": 2, "subsample": 0.8}, data, rounds,
            evals=[(data, "train")], evals_result=history, verbose_eval=False,
            callbacks=[hook, *more] if hook else [],
        )
        return {"model": zlib.crc32(booster.save_raw("json")), "rmse": history["train"]["rmse"]}

    def hook(name, ranks=(0, 1), **options):
        return rank in ranks and smhook_xgb.Hook(f"{out_dir}-{name}", strict=True, **options)

    everything = {"save_all": True, "train_data": data, "validation_data": data}
    results = {
        "plain": train(None),
        "early": train(made_early),
        "alone": train(hook("alone", [0], **everything)),
        "all": train(hook("all", include_workers="all", **everything)),
    }
    stopping.PATIENCE_SECS = 120
    stopper = hook("stop", on_finding="stop", rules=[ObjectsToRoundFour])
    results["stop"], results["after stop"] = train(stopper), train(stopper, 4)
    file = Path(f"{out_dir}-{rank}.toml")
    file.write_text('on_finding = "warn"')
    edited = hook("edited", config_file=file, rules=[ObjectsToRoundFour])
    results["edited"] = train(edited, 12, EditToStop(edited, file))
    stopping.PATIENCE_SECS = 0.2
    alone = hook("stop-alone", [0], on_finding="stop", rules=[ObjectsToRoundFour])
    results["stop alone"] = train(alone)
    try:
        hook("arrays", train_data=x)
    except ConfigError as error:
        results["refusal"] = str(error)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The prefix of the runs' folders, and the results, which both workers must agree on."""
    out_dir = str(tmp_path_factory.mktemp("workers") / "run")
    tracker = RabitTracker(host_ip="127.0.0.1", n_workers=2)
    tracker.start()
    command = [sys.executable, "-c", WORKER, json.dumps(tracker.worker_args()), out_dir]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        printed = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    tracker.wait_for(60)
    first, second = (json.loads(text.splitlines()[-1]) for text in printed)
    assert first == second
    return out_dir, first


@pytest.mark.parametrize(
    ("case", "workers"),
    [("early", ["worker_0"]), ("alone", ["worker_0"]), ("all", ["worker_0", "worker_1"])],
)
def test_who_writes(launch, case, workers):
    out_dir, results = launch
    assert results[case] == results["plain"]
    trial = smhook.create_trial(f"{out_dir}-{case}")
    assert (trial.workers(), len(trial.attempts())) == (workers, 1)
    stored = curve(trial, "train-rmse")
    assert stored == {step: results["plain"]["rmse"][step] for step in stored} != {}


def test_each_worker_stores_the_labels_of_its_own_rows(launch):
    labels = smhook.create_trial(f"{launch[0]}-all").tensor("labels")
    assert labels.value(10, worker="worker_0")[0] != labels.value(10, worker="worker_1")[0]


def test_all_workers_stop_at_the_same_round_and_the_next_fit_runs_in_full(launch):
    out_dir, results = launch
    assert (len(results["stop"]["rmse"]), len(results["after stop"]["rmse"])) == (6, 4)
    attempts = smhook.create_trial(f"{out_dir}-stop").attempts()
    assert [attempt.status for attempt in attempts] == ["stopped", "finished"]


def test_an_edit_to_stop_in_mid_fit_stops_all_workers_at_the_same_round(launch):
    out_dir, results = launch
    assert len(results["edited"]["rmse"]) == 6
    assert smhook.create_trial(f"{out_dir}-edited").status == "stopped"


def test_a_lone_hook_does_not_stop_its_worker(launch):
    out_dir, results = launch
    assert len(results["stop alone"]["rmse"]) == 12
    trial = smhook.create_trial(f"{out_dir}-stop-alone")
    assert trial.status == "finished"
    assert any("training goes on" in message for message in notices(trial))


def test_arrays_are_refused_because_a_dmatrix_takes_all_workers_to_make(launch):
    assert "collective" in launch[1]["refusal"]
