"""Real Ray Train workers. `ci/ray` runs these; without Ray they are skipped."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import smhook

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray: ci/ray")

LAUNCHER = ["-m", "smhook", "run", "--out-dir", "runs/a"]


def drive(folder, *fits, launcher=(), status=0):
    """The run, and the lines that smhook printed."""
    # Without this file Ray asks the clouds' metadata services, even with its usage reports off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    on_loopback = {
        "HOME": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # or a busy machine starves the workers
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [sys.executable, *launcher, Path(__file__).with_name("driver.py"), *map(json.dumps, fits)],
        cwd=folder,
        env=os.environ | on_loopback,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=550,
    )
    assert done.returncode == status, done.stdout
    return folder / "runs/a", re.findall(r"smhook: (.*)", done.stdout)


def attempts(run, training):
    trial = smhook.create_trial(run, training=training)
    return [(each.first_step, each.world_size, each.status) for each in trial.attempts()]


def test_two_fits_of_an_unchanged_driver(tmp_path):
    run, said = drive(tmp_path, {}, {"seed": 1}, launcher=LAUNCHER)
    assert [attempts(run, number) for number in (0, 1)] == [[(0, 2, "finished")]] * 2
    assert smhook.create_trial(run).tensor("loss").steps() == list(range(40))
    assert [line.split(",")[0] for line in said] == [
        f"recording to {run}",
        "No findings in 2 trainings",
    ]


def test_an_unchanged_driver_that_fails(tmp_path):
    run, said = drive(tmp_path, {"fails_at": 30, "retries": 0}, launcher=LAUNCHER, status=1)
    (finding,) = smhook.check(run).findings
    assert (finding.rule, finding.severity, finding.worker) == ("job_failed", "error", "worker_1")
    assert "a bad shard" in finding.message
    assert smhook.create_trial(run).tensor("loss").steps() == list(range(30))
    assert said[-1].startswith("1 finding")


def test_restarts_with_a_hook_in_the_training_function(tmp_path):
    job = {"fails_at": 30, "hook": {"save_all_workers": True}}
    run, _ = drive(
        tmp_path,
        job | {"saves_at": 20, "hook": job["hook"] | {"overwrite": True}},
        job | {"seed": 1},
        job | {"seed": 2, "saves_at": 20, "is_killed": True, "hook": {}},
    )
    assert attempts(run, 0) == [(0, 2, "exception"), (20, 2, "finished")]
    assert attempts(run, 1) == [(0, 2, "exception"), (30, 2, "finished")]
    assert [first for first, _, _ in attempts(run, 2)] == [0, 20]
    trial = smhook.create_trial(run, training=0)
    assert trial.workers() == ["worker_0", "worker_1"]
    assert trial.tensor("loss").steps(worker="worker_1") == list(range(40))
    found = [(x.rule, x.severity, x.training) for x in smhook.check(run).findings]
    assert found == [("job_failed", "info", number) for number in range(3)]
