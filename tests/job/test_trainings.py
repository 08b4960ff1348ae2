"""A run holds trainings, and a training holds attempts."""

import json
import math
import os
import shutil

import numpy as np
import pytest

import smhook
from smhook.cluster.process import LAUNCH_VARIABLE
from smhook.exceptions import RunNotFound
from smhook.job.trail import Sample, Trail
from tests.helpers import run_cli
from tests.jobs import finish, run_job, start_job, starts, tags


def fit(out_dir, steps=30, nan_at=None, state=None, **arguments):
    with smhook.BaseHook(out_dir, **arguments) as hook:
        if state is not None:
            hook.load_state_dict(state)
        for step in range(steps):
            with hook.step():
                hook.record_loss(math.nan if step == nan_at else 2 / (step + 1))
        return hook.state_dict()


def errors(result):
    return [(x.training, x.step) for x in result.findings if x.severity == "error"]


def shape(out_dir):
    return [each.attempts for each in smhook.create_trial(out_dir).trainings()]


def test_a_script_that_is_run_again_is_judged_alone_and_nothing_is_removed(out_dir, monkeypatch):
    for launch, nan_at in enumerate((20, None, 7)):
        monkeypatch.setenv(LAUNCH_VARIABLE, str(launch))
        fit(out_dir, nan_at=nan_at)
        assert [step for _, step in errors(smhook.check(out_dir))] == [nan_at] * bool(nan_at)
    assert shape(out_dir) == [[0], [1], [2]]
    assert smhook.create_trial(out_dir).steps() == list(range(30))
    assert errors(smhook.check(out_dir, training=0)) == [(0, 20)]
    assert errors(smhook.check(smhook.create_trial(out_dir, training=1))) == []
    with pytest.raises(RunNotFound, match="no training 3"):
        smhook.create_trial(out_dir, training=3)


def test_every_training_of_a_launch_is_judged_and_named(out_dir):
    for nan_at in (None, 20, None):
        fit(out_dir, nan_at=nan_at)
    result = smhook.check(out_dir)
    assert (errors(result), "exploding_tensor" in result.passed) == ([(1, 20)], False)
    assert errors(smhook.check(out_dir, follow=True)) == [(1, 20)]
    assert "at TRAIN step 20 of training 1" in run_cli("check", out_dir).stdout
    rows = json.loads(run_cli("inspect", "--json", out_dir).stdout)["trainings"]
    assert [row["verdict"] for row in rows] == [
        *("no findings", "exploding_tensor (error)", "no findings")
    ]
    assert (rows[0]["best_loss"], rows[0]["final_loss"]) == pytest.approx((2 / 30, 2 / 30))


def test_each_command_reaches_one_training(out_dir, tmp_path):
    fit(out_dir, 5, nan_at=3, profile=True)
    fit(out_dir, 9)

    def of_first(command, *options):
        return run_cli(command, out_dir, "--training", 0, *options)

    assert json.loads(of_first("inspect", "--json").stdout)["steps"]["TRAIN"]["last"] == 4
    of_second = run_cli("verify", out_dir, "--json", "--training", 1)
    assert json.loads(of_second.stdout)["step_records"] == 9
    assert of_first("check").returncode == 1
    assert of_first("profile").returncode == 0
    assert "nan" in of_first("export", "--csv", "-").stdout.lower()
    assert "step 3" in of_first("diff", "--training", 1, "--regex", "^loss").stdout
    assert of_first("report", "-o", tmp_path / "a.html").returncode == 0
    assert ", training 0</h1>" in (tmp_path / "a.html").read_text()
    absent = run_cli("inspect", out_dir, "--training", 2)
    assert (absent.returncode, absent.stderr.count("\n")) == (2, 1)


def test_a_checkpoint_continues_its_own_training_whatever_came_between(out_dir):
    state = fit(out_dir, 10)
    fit(out_dir, 25)
    fit(out_dir, 5, state=state)
    assert shape(out_dir) == [[0, 2], [1]]
    assert smhook.create_trial(out_dir).steps() == list(range(15))
    assert smhook.create_trial(out_dir, training=1).steps() == list(range(25))


def test_resume_settles_it(out_dir, monkeypatch):
    state = fit(out_dir, 10)
    fit(out_dir, 5, resume=True)
    assert smhook.create_trial(out_dir).steps() == list(range(15))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    fit(out_dir, 3, state=state, resume=False)
    assert (shape(out_dir), smhook.create_trial(out_dir).steps()) == ([[0, 1], [2]], [0, 1, 2])


def test_a_restart_continues_one_training_of_its_own_job(out_dir, monkeypatch):
    for job in ("7", "8"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        fit(out_dir, 4)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    fit(out_dir, 4)
    fit(out_dir, 4)
    assert shape(out_dir) == [[0, 2], [1], [3]]


def test_two_unrelated_jobs_at_once_hide_nothing_of_each_other(any_run):
    first = start_job(any_run, steps=6, tag=1, end="more", resume=None)
    first.stdout.readline()
    run_job(any_run, steps=3, tag=2, resume=None)
    first.communicate("14\n")
    assert tags(smhook.create_trial(any_run, training=0)) == [1] * 6 + [0] * 14
    assert tags(smhook.create_trial(any_run, training=1)) == [2] * 3


def test_a_job_gets_its_own_verdict_when_another_began_beside_it(out_dir):
    with smhook.BaseHook(out_dir) as hook:
        with hook.step():
            hook.record_loss(1.0)
        run_job(out_dir, steps=3, end="raise", status=1, resume=None)
    assert errors(smhook.check(out_dir)) == []
    assert errors(smhook.check(out_dir, training=1)) == [(1, 2)]


def test_the_ranks_of_two_jobs_find_their_own_attempts(out_dir):
    def rank(number, port):
        variables = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        job = {"steps": 2, "tag": port, "save_all_workers": True, "resume": None}
        return start_job(out_dir, variables, is_held=True, **job)

    jobs = [rank(0, 1), rank(0, 2), rank(1, 1), rank(1, 2)]
    for job in jobs:
        assert job.stdout.readline() == "held\n"
    assert [finish(job)[0] for job in jobs] == [[(0, 0)], [(1, 0)], [(0, 0)], [(1, 0)]]


def test_a_copy_that_stores_nothing_still_logs_its_findings_and_says_so_at_flush(out_dir):
    job = {"steps": 3, "tag": math.nan, "end": "more, then wait"}
    first = start_job(out_dir, **job)
    first.stdout.readline()
    output, log = start_job(out_dir, **job).communicate("1\n\n")
    assert (output.split()[-1], "exploding_tensor" in log) == ("False", True)
    assert first.communicate("1\n\n")[0].split()[-1] == "True"


def test_steps_that_arrive_after_a_restart_are_not_hidden_by_it(out_dir, tmp_path):
    with smhook.BaseHook(out_dir) as hook:
        for step in range(30):
            if step == 10:
                hook.flush()
                stored_in_time = shutil.copytree(out_dir, tmp_path / "early")
            with hook.step():
                hook.record_loss(math.nan if step == 20 else 1.0)
    run_job(str(stored_in_time), steps=15, tag=2)
    assert starts(smhook.create_trial(stored_in_time)) == [0, 10]
    shutil.copytree(out_dir, stored_in_time, dirs_exist_ok=True)
    trial = smhook.create_trial(stored_in_time)
    assert (trial.steps(smhook.modes.TRAIN), starts(trial)) == (list(range(45)), [0, 30])
    assert tags(trial)[29:31] == [1, 2]
    assert trial.tensor("w").value(30)[0] == 2e9 + 10
    assert errors(smhook.check(trial)) == [(None, 20)]


def test_an_unused_hook_gives_no_verdict(out_dir):
    smhook.BaseHook(out_dir).close()
    done = run_cli("check", out_dir)
    assert (done.returncode, "No findings" in done.stdout) == (2, False)


def test_a_required_rule_that_is_skipped_fails(out_dir):
    fit(out_dir)
    assert run_cli("check", out_dir, "--require", "exploding_tensor,job_failed").returncode == 0
    done = run_cli("check", out_dir, "--require", "overfit")
    assert (done.returncode, "overfit is required" in done.stderr) == (1, True)
    assert run_cli("check", out_dir, "--require", "overfitt").returncode == 2


class LossAboveOne(smhook.Rule):
    def observe(self, step):
        if step.scalars["loss"] > 1:
            return self.finding(step, "The loss is above 1.")


def test_what_the_job_found_with_its_own_rule_appears_in_check(out_dir):
    fit(out_dir, nan_at=9, rules=["default", LossAboveOne])
    found = [(x.rule, x.step) for x in smhook.check(out_dir).findings]
    assert found == [("exploding_tensor", 9), ("loss_above_one", 0)]
    assert [x.rule for x in smhook.check(out_dir, ["job_failed"]).findings] == []
    assert smhook.check(out_dir, {"exploding_tensor": False}).findings[0].rule == "loss_above_one"


def walk(random, size, steps=60):
    """The weights of a model that drifts noisily towards a goal."""
    weights, goal = random.uniform(-0.5, 0.5, (2, size))
    path = [weights]
    for _ in range(steps):
        path.append(path[-1] + 0.05 * (goal - path[-1]) + random.normal(0, 0.003, size))
    return path


@pytest.mark.parametrize("size", [2, 5, 128])
def test_a_trail_knows_its_own_weights_and_no_fresh_ones(size):
    random = np.random.default_rng(0)
    for _ in range(300):
        path = walk(random, size)
        trail = Trail(["w"], [Sample(x, None, path[x]) for x in range(0, 61, 3)])
        assert trail.nearest(random.uniform(-0.5, 0.5, size)) is None
        assert trail.nearest(path[0]) is None
        assert trail.nearest(path[30]).train_step == 30
        assert size < 128 or trail.nearest(path[31]).train_step in (30, 33)
        assert trail.was_left(path[0], 60) and not trail.was_left(path[59], 60)


@pytest.mark.long
def test_a_restart_of_512_ranks_asks_as_much_of_each_as_one_of_32(tmp_path, monkeypatch):
    from smhook.storage.local import LocalStore

    asked = []
    for name in ("read", "sizes"):
        plain = getattr(LocalStore, name)

        def counted(store, *arguments, plain=plain, name=name, **options):
            result = plain(store, *arguments, **options)
            asked.append(1 + len(result) // 1000 if name == "sizes" else 1)  # S3's pages
            return result

        monkeypatch.setattr(LocalStore, name, counted)
    monkeypatch.setattr(os, "fsync", lambda file: None)

    def requests_of_a_rank(size):
        group = {"world_size": size, "save_all_workers": True, "resume": True, "rules": False}
        for rank in range(size):
            fit(tmp_path / str(size), 2, rank=rank, **group)
        # The dearest case: no rank has opened the attempt yet.
        asked.clear()
        assert fit(tmp_path / str(size), 1, rank=size - 1, **group)["steps"]["TRAIN"] == 3
        return sum(asked)

    assert requests_of_a_rank(512) == requests_of_a_rank(32) <= 12


@pytest.mark.long
def test_the_ranks_of_a_large_job_join_after_an_outage_at_their_first_step(s3_run, s3_proxy):
    group = {"world_size": 17, "save_all_workers": True, "resume": True, "flush_secs": 0.4}
    for rank in range(17):
        fit(s3_run, 2, rank=rank, **group)
    hooks = [smhook.BaseHook(s3_run, rank=rank, **group) for rank in range(17)]
    s3_proxy.fault = "reset"
    for hook in hooks:
        with hook.step():
            hook.record_loss(7.0)
    s3_proxy.fault = None
    assert all(hook.flush() for hook in hooks)
    trial = smhook.create_trial(s3_run)
    assert (trial.steps(), len(trial.tensor("loss").workers(2))) == ([0, 1, 2], 17)


def test_a_short_path_that_doubles_back_has_not_been_left():
    path = np.outer([0, -1, 2, 9, 20, 36, 55], np.ones(8))
    trail = Trail(["w"], [Sample(x, None, path[x]) for x in range(5)])
    assert not trail.was_left(path[6], 6)
    assert trail.was_left(path[6] * 10, 6)
