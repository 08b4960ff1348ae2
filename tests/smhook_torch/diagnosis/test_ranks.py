"""Two real ranks on gloo. The scenarios are in ranks.py, and share a launch where they can."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import smhook
from tests.helpers import notices
from tests.smhook_torch.diagnosis.trainings import BAD, alarms, incidents

STOPS = ["stop", "stop_found_by_the_chief_alone", "stop_under_a_scaler", "stop_without_a_model"]
OTHERS = ["healthy", "fault_on_the_second_rank", "drift", "never_synchronised", "unrelated_models"]
PARTLY_HOOKED = ["stop_by_edits_that_come_apart", "hook_on_one_rank"]
UNREPLAYABLE = {"sharded": "FSDP", "collective_in_forward": "communicates with other ranks"}


def launch(folder, *scenarios, module="tests.smhook_torch.diagnosis.ranks"):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", module, str(folder), *scenarios]
    root = Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as job:
        try:
            errors = job.communicate(timeout=400)[1]
        finally:
            job.terminate()
    return job.returncode, errors


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    status, errors = launch(folder, *STOPS, *OTHERS, *UNREPLAYABLE, *PARTLY_HOOKED)
    assert status == 0, errors
    return folder


def endings(runs, scenario):
    return [json.loads((runs / f"{scenario}.{rank}.json").read_text()) for rank in range(2)]


def test_a_healthy_group_runs_to_its_end(runs):
    assert endings(runs, "healthy") == [{"step": 54, "reason": None}] * 2
    assert alarms(runs / "healthy") == []
    assert "replica_divergence" in smhook.check(runs / "healthy").passed


def test_the_rank_that_made_the_nan_reports_it(runs):
    run = runs / "fault_on_the_second_rank"
    origins = {each.worker: each.data["origin"] for each in incidents(run)}
    assert origins == {"worker_0": "other_rank", "worker_1": "backward"}
    (finding,) = smhook.check(run).findings
    assert (finding.step, finding.worker, finding.layer) == (BAD, "worker_1", "block.trap")


@pytest.mark.parametrize("scenario", STOPS)
def test_all_ranks_stop_at_the_same_step_for_the_same_reason(runs, scenario):
    first, second = endings(runs, scenario)
    assert first == second
    rule = "double_softmax" if "chief" in scenario else "exploding_tensor"
    assert rule in first["reason"]
    assert rule == "double_softmax" or BAD < first["step"] <= BAD + 2
    (attempt,) = smhook.create_trial(runs / scenario).attempts()
    assert (attempt.status, attempt.detail) == ("stopped", first["reason"])


def test_replicas_that_drift_apart(runs):
    assert alarms(runs / "drift") == [("replica_divergence", "head")]
    (finding,) = smhook.check(runs / "never_synchronised").findings
    assert (finding.rule, finding.step) == ("replica_divergence", 1)
    assert alarms(runs / "unrelated_models") == []


@pytest.mark.parametrize("scenario", UNREPLAYABLE)
def test_models_that_need_all_ranks_are_not_replayed(runs, scenario):
    (finding,) = smhook.check(runs / scenario).findings
    assert (finding.rule, finding.step) == ("exploding_tensor", BAD)
    assert finding.tensor.startswith("gradient/")
    assert UNREPLAYABLE[scenario] in finding.message


@pytest.mark.long
def test_the_reason_is_stored_although_the_launcher_kills_the_slower_rank(tmp_path):
    status, errors = launch(tmp_path, "uncaught_stop")
    assert status != 0
    (attempt,) = smhook.create_trial(tmp_path / "uncaught_stop").attempts()
    assert (attempt.status, attempt.detail) == ("stopped", "by request, after exploding_tensor"), (
        errors
    )


def test_a_hook_on_one_rank_neither_hangs_the_group_nor_destroys_it(runs):
    assert endings(runs, "hook_on_one_rank") == [{"step": 19, "reason": None}] * 2
    trial = smhook.create_trial(runs / "hook_on_one_rank")
    assert trial.status == "finished"
    assert any("training goes on" in message for message in notices(trial))
    assert "exploding_tensor" in [finding.rule for finding in smhook.check(trial).findings]


def test_ranks_that_see_an_edit_at_different_steps_stop_together(runs):
    first, second = endings(runs, "stop_by_edits_that_come_apart")
    assert first == second
    assert "exploding_tensor" in first["reason"] and BAD + 3 < first["step"] < 98
