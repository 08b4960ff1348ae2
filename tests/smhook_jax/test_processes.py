import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import smhook
from tests import docs
from tests.smhook_jax import script
from tests.smhook_jax.support import notices, values


def assert_is_the_scripts_run(out_dir):
    trial, scores = smhook.create_trial(out_dir), script.X @ script.W
    slope = 2 * script.X.T @ scores / scores.size
    assert (trial.steps(), trial.workers(), notices(trial)) == ([*range(12)], ["worker_0"], [])
    assert values(trial, "loss")[0] == pytest.approx((scores**2).mean(), rel=1e-5)
    assert values(trial, "gradient_norm")[0] == pytest.approx(np.linalg.norm(slope), rel=1e-5)
    assert trial.tensor("w").reduction_value(0, "std") == pytest.approx(script.W.std(), rel=1e-5)
    assert trial.tensor_names(regex="^gradient/") == ["gradient/w"]


def test_smhook_run_needs_no_change_to_the_script(out_dir):
    command = [sys.executable, "-m", "smhook", "run", "--out-dir", out_dir, script.__file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert_is_the_scripts_run(out_dir)


def run_two(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    ranks = [
        subprocess.Popen([sys.executable, script.__file__, port, rank, *arguments], env=environment)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_of_two_processes_one_writes_the_statistics_of_the_whole(out_dir):
    run_two(out_dir)
    assert_is_the_scripts_run(out_dir)


def test_a_hook_on_one_process_alone_leaves_the_step_as_it_is(out_dir):
    run_two(out_dir, "1")
    trial = smhook.create_trial(out_dir)
    assert trial.steps() == []
    assert "every process needs a hook" in notices(trial)[0]


def test_the_example_finds_its_planted_fault(tmp_path):
    command = [sys.executable, docs.ROOT / "examples/jax_digits.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert smhook.check(tmp_path / "healthy").findings == []
    finding = smhook.check(tmp_path / "faulty").findings[0]
    assert (finding.rule, finding.layer) == ("dead_relu", "hidden")


def test_the_manuals_page_runs(tmp_path):
    docs.assert_runs("\n".join(docs.snippets(docs.ROOT / "docs/jax.md")), tmp_path)
