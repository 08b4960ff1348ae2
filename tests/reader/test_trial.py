import json
import pathlib
import threading

import numpy as np
import pytest

import smhook
from smhook import ReductionConfig, StepState, exceptions, modes
from tests.helpers import record, saving_all


def step_of(hook, number, mode=modes.TRAIN):
    record(hook, {"w": np.array([3.0, 4.0]) * number, "loss": float(number)}, mode)


@pytest.fixture
def trial(out_dir):
    """TRAIN steps 0 to 4, then EVAL steps 0 to 2; the even ones are saved."""
    with saving_all(out_dir, every=2) as hook:
        for number in range(8):
            step_of(hook, number, modes.TRAIN if number < 5 else modes.EVAL)
    return smhook.create_trial(out_dir)


def test_steps_and_names(trial):
    assert trial.steps() == [0, 2, 4, 5, 7]
    assert trial.steps(modes.EVAL) == [0, 2]
    assert trial.tensor_names(mode=modes.PREDICT) == []
    assert trial.tensor_names(regex="^w") == trial.tensor_names(collection="weights") == ["w"]
    assert trial.tensor("w").prev_steps(5, 2) == [4, 5]
    assert trial.workers() == trial.tensor("w").workers(0) == ["worker_0"]
    assert smhook.create_trial(trial.path, range_steps=(2, 5)).steps() == [2, 4]


def test_values_and_statistics_from_whole_tensors(trial):
    assert trial.tensor("w").value(2, modes.EVAL).tolist() == [21, 28]
    assert trial.tensor("w").reduction_value(2, "l2") == 10
    assert trial.tensor("w").reduction_value(2, "std") == 1
    steps, values = trial.tensor("w").series("l2", modes.EVAL)
    assert (steps.tolist(), values.tolist()) == ([0, 2], [25, 35])


def test_each_missing_thing_has_its_error(trial):
    with pytest.raises(exceptions.TensorUnavailable, match="Did you mean 'loss'"):
        trial.tensor("los")
    with pytest.raises(exceptions.StepUnavailable, match="not saved"):
        trial.tensor("w").value(1)
    with pytest.raises(exceptions.InvalidWorker):
        trial.tensor("w").value(0, worker="worker_1")
    with pytest.raises(exceptions.NoMoreData):
        trial.wait_for_steps([8])
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        trial.tensor("w").reduction_value(0, "maen")


def test_a_mistyped_path_fails_at_once_and_makes_nothing(tmp_path):
    with pytest.raises(exceptions.RunNotFound, match="nowhere"):
        smhook.create_trial(tmp_path / "nowhere")
    assert not list(tmp_path.iterdir())


def test_a_newer_format_is_refused_by_name(trial):
    pathlib.Path(trial.path, "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(exceptions.UnsupportedFormat, match="version 99"):
        smhook.create_trial(trial.path)
    with pytest.raises(exceptions.ConfigError, match="version 99"):
        smhook.BaseHook(trial.path)


def test_a_link_cannot_lead_out_of_the_run(trial, tmp_path):
    (segment,) = pathlib.Path(trial.path).glob("tensors/*/*.tfrecord")
    segment.symlink_to(segment.rename(tmp_path / "outside"))
    with pytest.raises(exceptions.StorageError, match="out of the run"):
        trial.tensor("w").value(0)


def test_a_series_of_statistics_needs_no_whole_tensor(out_dir):
    config = ReductionConfig(["mean"], save_raw_tensor=True)
    with saving_all(out_dir, reduction_config=config) as hook:
        for number in range(3):
            step_of(hook, number)
    for segment in pathlib.Path(out_dir).glob("tensors/*/*"):
        segment.unlink()
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("w").series("sum").values.tolist() == [0, 7, 14]
    assert trial.table(["loss", "w"], ["mean"])[1][:, :, 0].tolist() == [[0, 0], [1, 3.5], [2, 7]]
    frame = trial.to_pandas()
    assert frame.query("tensor == 'w' and statistic == 'mean'").value.tolist() == [0, 3.5, 7]
    assert frame.query("tensor == 'loss'").step.tolist() == [0, 1, 2]


def test_a_live_run(out_dir):
    hook = saving_all(out_dir, every=2)
    for number in range(2):
        step_of(hook, number)
    hook.flush()
    trial = smhook.create_trial(out_dir)
    assert (trial.status, trial.loaded_all_steps) == ("running", False)
    states = [trial.has_passed_step(step, modes.TRAIN) for step in range(3)]
    assert states == [StepState.AVAILABLE, StepState.UNAVAILABLE, StepState.NOT_YET_AVAILABLE]
    with pytest.raises(exceptions.StepNotYetAvailable):
        trial.tensor("w").value(2)
    with pytest.raises(TimeoutError):
        trial.wait_for_steps([2], timeout=0.05)
    with pytest.raises(TimeoutError):
        list(trial.follow(timeout=0.05))
    step_of(hook, 2)
    hook.flush()
    assert trial.tensor("w").value(2).tolist() == [6, 8]
    hook.close()
    assert (trial.status, trial.loaded_all_steps) == ("finished", True)


def test_follow_yields_each_step_once_and_ends_with_the_job(out_dir):
    def train():
        with saving_all(out_dir) as hook:
            for number in range(30):
                step_of(hook, number)
                hook.flush()

    job = threading.Thread(target=train)
    job.start()
    followed = [step.scalars["loss"] for step in smhook.create_trial(out_dir, timeout=60).follow()]
    job.join()
    assert followed == list(range(30))


def test_following_a_worker_that_never_comes_times_out(out_dir):
    with saving_all(out_dir) as hook:
        step_of(hook, 1)
        hook.flush()
        with pytest.raises(exceptions.WaitTimeout):
            list(smhook.create_trial(out_dir).follow("worker_7", timeout=0.2))


def test_wrong_kinds_of_argument_are_named(trial):
    for argument in ({"range_steps": 5}, {"range_steps": ("1", "2")}, {"attempt": "0"}):
        with pytest.raises(exceptions.ConfigError, match=next(iter(argument))):
            smhook.create_trial(trial.path, **argument)
    with pytest.raises(exceptions.ConfigError, match="whole number, not '2'"):
        trial.tensor("w").value("2")
