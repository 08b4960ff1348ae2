"""Real wandb, offline, and MLflow on a folder. `ci/trackers` runs these."""

import math

import pytest

import smhook
from smhook.alerts import outbox, trackers
from smhook.exceptions import ConfigError
from tests.helpers import notices

wandb = pytest.importorskip("wandb", reason="needs wandb: ci/trackers")
mlflow = pytest.importorskip("mlflow", reason="needs MLflow: ci/trackers")


@pytest.fixture(autouse=True)
def local_stores(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "PERIOD_SECS", 0.0)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())


def step(hook, loss):
    with hook.step():
        hook.record_loss(loss)
    outbox.wait_for_all()


def test_wandb_gets_both_and_keeps_the_scripts_steps(out_dir):
    # With nothing that describes the machine, for which wandb might ask a metadata service.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    with wandb.init(settings=settings) as run, smhook.BaseHook(out_dir, log_to="wandb") as hook:
        for number, loss in enumerate((3.0, 2.0, 1.0)):
            step(hook, loss)
            assert run.step == number
            run.log({"own": number})
            row = [run.summary[key] for key in ("_step", "own", "smhook/step", "smhook/loss")]
            assert row == [number, number, number, loss]
        step(hook, math.nan)
        assert "at TRAIN step 3" in run.summary["smhook/finding/exploding_tensor"]
        assert run.step == 3


def test_mlflow_gets_both_and_a_failure_that_ended_its_run(out_dir):
    hook = smhook.BaseHook(out_dir, log_to="mlflow")
    with pytest.raises(MemoryError), hook, mlflow.start_run() as run:
        for loss in (3.0, 2.0, math.nan):
            step(hook, loss)
        raise MemoryError
    client, name = mlflow.MlflowClient(), run.info.run_id
    history = client.get_metric_history(name, "smhook/loss")
    assert [(x.step, str(x.value)) for x in history] == [(0, "3.0"), (1, "2.0"), (2, "nan")]
    tags = client.get_run(name).data.tags
    assert "at TRAIN step 2" in tags["smhook/finding/exploding_tensor"]
    assert "MemoryError" in tags["smhook/finding/job_failed"]


def test_no_run_is_started(out_dir, tmp_path):
    with smhook.BaseHook(out_dir, log_to=["wandb", "mlflow"]) as hook:
        step(hook, math.nan)
    assert (wandb.run, mlflow.active_run()) == (None, None)
    assert [x.name for x in tmp_path.iterdir()] == ["run"]
    assert sorted(notices(smhook.create_trial(out_dir))) == [
        f"log_to: the script had no active {name} run." for name in ("mlflow", "wandb")
    ]


def test_a_misspelt_tracker_is_refused(out_dir):
    with pytest.raises(ConfigError, match="Did you mean 'wandb'"):
        smhook.BaseHook(out_dir, log_to="wanbd")
