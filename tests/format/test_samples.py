"""Runs stored by each released format version. These files must never be written again."""

import pathlib
import shutil

import ml_dtypes
import numpy as np
import pytest

import smhook
from smhook import modes
from smhook.format.run_file import FORMAT_VERSION
from tests.helpers import run_cli

SAMPLES = pathlib.Path(__file__).parent / "samples"


@pytest.fixture(params=["with its indexes", "from event files alone"])
def copy_of(request, tmp_path):
    def copy(name):
        run = shutil.copytree(SAMPLES / name, tmp_path / "run")
        for index in list(run.rglob("*.index")) if request.param != "with its indexes" else ():
            index.unlink()
        return run

    return copy


@pytest.fixture
def version_1(copy_of):
    """Two workers. Attempt 0 trains steps 0 to 3; attempt 1 resumes at 2, trains and evaluates."""
    return copy_of("version-1")


def test_the_current_version_has_a_sample():
    assert (SAMPLES / f"version-{FORMAT_VERSION}" / "run.json").exists()


def test_version_1(version_1):
    trial = smhook.create_trial(version_1)
    assert [(x.first_step, x.status) for x in trial.attempts()] == [
        (0, "exception"),
        (2, "finished"),
    ]
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 1, 2], [0])
    assert trial.tensor("loss").series().values.tolist() == [0, 1, 12, 13]
    assert trial.tensor("loss").value(1, worker="worker_1") == 1.5
    assert smhook.create_trial(version_1, attempt=0).tensor("loss").value(3) == 3
    weight = trial.tensor("fc.weight")
    assert weight.value(2).tolist() == [[2, 3, 4], [5, 6, 7]]
    assert weight.value(2, worker="worker_1").tolist() == [[5, 6, 7]]
    assert weight.reduction_value(2, "std") == pytest.approx(np.arange(6).std())
    assert (weight.info.kind, weight.info.layer, weight.info.order) == ("weight", "fc", 0)
    half = trial.tensor("half").value(0)
    assert (half.dtype, half.tolist()) == (ml_dtypes.bfloat16, [1.5, -2])
    assert trial.tensor("words").value(0).tolist() == ["yes", "naïve"]
    assert trial.tensor("scalar/late").value(3) == 7
    assert trial.collection("all").reduction_config.reductions == ["std"]
    (note,) = trial.notes("sample")
    assert trial.read_attachment(note.data["file"], note.worker, note.attempt) == b"attached"


def test_version_1_verifies_and_can_be_continued(version_1):
    assert run_cli("verify", version_1).returncode == 0
    with smhook.BaseHook(version_1, resume=True) as hook, hook.step():
        hook.record_loss(14.0)
    assert smhook.create_trial(version_1).tensor("loss").series().values.tolist()[-2:] == [13, 14]


def test_version_2(copy_of):
    """Training 0 raises after step 2, and is resumed by its weights. Training 1 has a selection."""
    run = copy_of("version-2")
    assert run_cli("verify", run).returncode == 0
    first, second = (smhook.create_trial(run, training=number) for number in (0, 1))
    assert [(x.attempts, x.hyperparameters) for x in first.trainings()] == [
        ([0, 1], {"lr": 0.5}),
        ([2], {"lr": 2.0}),
    ]
    assert first.tensor("loss").series().values.tolist() == [5, 6, 7, 8, 9]
    assert first.tensor("scalar/timed").timestamp(2) == 1_000_000_000
    (failure,) = smhook.check(first, ["job_failed"]).findings
    assert (failure.severity, failure.step) == ("info", 2)
    assert "train.py:18" in failure.message and "ValueError: bad batch" in failure.message
    assert second.tensor("loss").steps() == [0, 2]
    assert second.with_health().tensor("loss").steps() == [0, 1, 2, 3]
    assert second.tensor("w").value(2).tolist() == [2, 2]
