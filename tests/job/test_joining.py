"""Ranks agree on an attempt and its first step. Each rank here is a real process."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import smhook
from smhook.job import lifecycle
from smhook.storage import open_store
from tests.helpers import record, saving_all
from tests.jobs import expected, finish, run_job, start_job, starts, tags
from tests.smdebug_runs import assert_equals_expected, copy_of, expected_of


def group(out_dir, ranks, size=2, env=None, **job):
    variables = [{"RANK": str(r), "WORLD_SIZE": str(size), **(env or {})} for r in ranks]
    return [start_job(out_dir, env=x, save_all_workers=True, **job) for x in variables]


@pytest.mark.long
def test_ranks_that_start_together_agree_at_every_launch(any_run):
    for launch in range(2):
        said = finish(*group(any_run, range(3), size=3, steps=4, tag=launch))
        assert said == [[(launch, 4 * launch)]] * 3
    trial = smhook.create_trial(any_run)
    assert (trial.steps(), starts(trial)) == (list(range(8)), [0, 4])
    assert trial.workers() == ["worker_0", "worker_1", "worker_2"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_rank_that_starts_after_the_other_has_ended_joins_each_of_its_fits(out_dir, order):
    for rank in order:
        assert finish(*group(out_dir, [rank], steps=3, fits=2)) == [[(0, 0), (1, 3)]]
    assert smhook.create_trial(out_dir).steps() == list(range(6))


def test_ranks_killed_at_different_steps_resume_after_the_last_that_all_finished(any_run):
    same_id = {"TORCHELASTIC_RUN_ID": "job"}
    jobs = [
        *group(any_run, [0], env=same_id, steps=7, end="SIGKILL"),
        *group(any_run, [1], env=same_id, steps=4, end="SIGKILL"),
    ]
    finish(*jobs, status=-signal.SIGKILL)
    trial = smhook.create_trial(any_run)
    assert (trial.steps(), trial.status) == ([0, 1, 2, 3], "unknown")
    assert trial.steps(show_incomplete_steps=True) == list(range(7))
    assert finish(*group(any_run, [1, 0], env=same_id, steps=2, tag=1)) == [[(1, 4)]] * 2
    trial.refresh()
    assert tags(trial, "worker_0") == tags(trial, "worker_1") == [0, 0, 0, 0, 1, 1]


def test_resuming_from_a_checkpoint_hides_the_abandoned_steps(any_run):
    run_job(any_run, steps=16, end="SIGKILL", status=-signal.SIGKILL)
    run_job(any_run, steps=3, resume_at=10, tag=1)
    trial = smhook.create_trial(any_run)
    assert tags(trial) == [0] * 10 + [1] * 3
    np.testing.assert_array_equal(trial.tensor("w").value(12), expected(12, tag=1))
    assert tags(smhook.create_trial(any_run, attempt=0)) == [0] * 16


def test_a_rank_that_missed_a_launch_does_not_join_it_later(out_dir):
    finish(*group(out_dir, [0], env={"TORCHELASTIC_RESTART_COUNT": "0"}, steps=2))
    for rank in (1, 0):
        restarted = group(out_dir, [rank], env={"TORCHELASTIC_RESTART_COUNT": "1"}, steps=2)
        assert finish(*restarted) == [[(1, 0)]]


def test_a_member_of_a_group_joins_no_attempt_older_than_itself(out_dir):
    run_job(out_dir, in_group=[0, 2], save_all_workers=True, steps=2, linger=1.1)
    assert run_job(out_dir, in_group=[1, 2], save_all_workers=True, steps=2) == [(1, 0)]


def fit(out_dir, steps, rank=None, size=2, **arguments):
    if rank is not None:
        arguments |= {"rank": rank, "world_size": size}
    hook = saving_all(out_dir, **{"resume": True} | arguments)
    for _ in range(steps):
        record(hook, {"w": np.ones(3)})
    return hook


def test_a_rank_that_writes_nothing_leaves_no_file_and_counts_with_the_chief(out_dir):
    fit(out_dir, 3, rank=1).close()
    assert not os.path.exists(out_dir)
    fit(out_dir, 3, rank=0).close()
    with fit(out_dir, 2, rank=1) as other, fit(out_dir, 2, rank=0) as chief:
        assert other.state_dict() == chief.state_dict()
    trial = smhook.create_trial(out_dir)
    assert (trial.workers(), starts(trial)) == (["worker_0"], [0, 3])


def test_a_second_fit_does_not_cut_off_a_rank_that_is_still_writing_the_first(out_dir):
    slow = fit(out_dir, 1, rank=1, save_all_workers=True)
    fit(out_dir, 5, rank=0, save_all_workers=True).close()
    fit(out_dir, 2, rank=0, save_all_workers=True).close()
    for _ in range(4):
        record(slow, {"w": np.ones(3)})
    fit(out_dir, 2, rank=1, save_all_workers=True).close()
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), starts(trial)) == (list(range(7)), [0, 5])


def test_the_world_size_may_change_at_a_restart(out_dir):
    for size in (2, 3, 1):
        for rank in reversed(range(size)):
            fit(out_dir, 2, rank, size, save_all_workers=True).close()
    trial = smhook.create_trial(out_dir)
    assert [x.world_size for x in trial.attempts()] == [2, 3, 1]
    assert [len(trial.tensor("w").workers(step)) for step in trial.steps()] == [2, 2, 3, 3, 1, 1]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_overwrite_removes_earlier_launches_and_spares_its_own(any_run, order):
    for rank in order:
        fit(any_run, 5, rank, save_all_workers=True).close()
    trial = smhook.create_trial(any_run)
    for rank in order:
        fit(any_run, 2, rank, save_all_workers=True, overwrite=True).close()
    assert trial.refresh()
    assert (trial.steps(), starts(trial)) == ([0, 1], [0])
    assert trial.tensor("w").workers(1) == ["worker_0", "worker_1"]


def test_overwrite_removes_all_of_smhooks_files_and_no_others(out_dir):
    with fit(out_dir, 2, export_tensorboard=True) as hook:
        hook.recorder.attach("trace.json", b"{}")
    for path in ("stop/order.json", "stop/3fa9-12/0"):
        open_store(out_dir).put(path, b"")
    old = {path for path in Path(out_dir).rglob("*") if path.is_file()}
    theirs = [Path(out_dir, name) for name in ("model.pt", "steps/notes.txt", "tensorboard/mine")]
    for path in theirs:
        path.write_text("keep")
    fit(out_dir, 1, overwrite=True).close()
    assert {path.name for path in old if path.exists()} == {"run.json", "claim.lock"}
    assert all(path.read_text() == "keep" for path in theirs)


@pytest.mark.parametrize("counter", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_overwrite_is_ignored_when_a_launcher_restarts_the_job(out_dir, monkeypatch, counter):
    fit(out_dir, 3, overwrite=True).close()
    monkeypatch.setenv(counter, "1")
    fit(out_dir, 2, overwrite=True, resume=None).close()
    assert smhook.create_trial(out_dir).steps() == list(range(5))


def test_a_new_hook_closes_the_earlier_one_and_says_that_it_continues(out_dir, caplog):
    fit(out_dir, 3)
    second = fit(out_dir, 1)
    assert lifecycle.open_hooks(smhook.BaseHook) == [second]
    assert "from step 3, as attempt 1" in caplog.text


def test_a_lost_or_damaged_attempt_file_costs_nothing(out_dir):
    for harm in (Path.unlink, lambda path: path.write_text("{"), lambda path: None):
        fit(out_dir, 2, rank=0).close()
        harm(max(Path(out_dir, "attempts").iterdir()))
    assert starts(smhook.create_trial(out_dir)) == [0, 2, 4]


def test_of_four_plain_processes_one_writes_and_the_others_warn_once(out_dir):
    jobs = [start_job(out_dir, steps=3, end="wait") for _ in range(4)]
    for job in jobs:
        job.stdout.readline()
    warnings = [job.communicate("\n")[1].count("records nothing") for job in jobs]
    assert (sorted(warnings), [job.returncode for job in jobs]) == ([0, 1, 1, 1], [0] * 4)
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), starts(trial)) == ([0, 1, 2], [0])


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_hook_carries_on_after_smdebug_and_spares_its_files(tmp_path, overwrite):
    run = copy_of("torch_full", tmp_path)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with saving_all(run, overwrite=overwrite, resume=True) as hook:
        record(hook, {"w": np.ones(2)})
    assert {path: path.read_bytes() for path in before} == before
    trial = smhook.create_trial(run)
    assert trial.steps() == ([0] if overwrite else [0, 2, 4, 6, 7, 9, 12, 13])
    assert trial.tensor("w").steps(smhook.modes.TRAIN) == [0 if overwrite else 7]
    assert_equals_expected(smhook.create_trial(run, attempt=0), expected_of("torch_full"))
