"""What needs a process of its own: devices, a cluster, another backend, a missing framework."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import smhook
from smhook.adapter import Worker
from smhook_tf.watching.cluster import worker_of
from tests.helpers import notices, run_python
from tests.smhook_tf.support import (
    assert_gradients_made_the_updates,
    batch_of,
    data,
    loss_of,
    values,
)

ROOT = Path(__file__).parents[2]


def start(job, *arguments, **environment):
    command = [sys.executable, "-m", "tests.smhook_tf.jobs", job, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def wait_for(*processes):
    try:
        for process in processes:
            _, errors = process.communicate(timeout=400)
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    wait_for(start("mirrored", folder))
    return folder


@pytest.mark.parametrize("style", ["fit", "function", "eager"])
def test_replicas_are_joined_into_the_whole_step(mirrored, style):
    trial = smhook.create_trial(mirrored / style)
    assert trial.steps() == [0, 1, 2]
    assert_gradients_made_the_updates(trial)
    for step in trial.steps():
        x, y = batch_of(data(3), step)
        np.testing.assert_array_equal(trial.inputs(step), [x])
        assert trial.tensor("loss").value(step) == pytest.approx(loss_of(trial, step, y), rel=1e-5)
    assert notices(trial) == []


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    addresses = {"chief": [free_address()], "worker": [free_address()]}
    configs = [{"cluster": addresses, "task": {"type": role, "index": 0}} for role in addresses]
    wait_for(*(start("worker", folder, TF_CONFIG=json.dumps(each)) for each in configs))
    return folder, [json.loads((folder / f"{role}.json").read_text()) for role in addresses]


@pytest.mark.parametrize("case", ["all", "chief only", "embedded"])
@pytest.mark.long
def test_two_workers_store_the_gradient_that_they_share(cluster, case):
    folder, results = cluster
    trial = smhook.create_trial(folder / case)
    assert trial.workers() == ["worker_0", "worker_1"][: 1 + (case == "all")]
    assert_gradients_made_the_updates(trial)
    assert all(result[case]["weights"] == results[0]["plain"]["weights"] for result in results)
    for worker, result in zip(trial.workers(), results, strict=False):
        stored = trial.tensor("loss").values(worker=worker)
        assert list(stored.values()) == result[case]["losses"][: len(stored)]


def test_workers_stop_together_and_never_alone(cluster):
    folder, results = cluster
    assert [len(result["stop"]["losses"]) for result in results] == [3, 3]
    assert smhook.create_trial(folder / "stop").status == "stopped"
    assert [len(result["stop alone"]["losses"]) for result in results] == [12, 12]
    assert "would hang" in notices(smhook.create_trial(folder / "stop alone"))[-1]


@pytest.mark.parametrize(
    ("role", "index", "rank"),
    [("chief", 0, 0), ("worker", 1, 2), ("ps", 0, None), ("evaluator", 0, None)],
)
def test_ranks_of_roles(role, index, rank):
    class Strategy:
        cluster_resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}),
            task_type=role,
            task_id=index,
        )

    assert worker_of(Strategy()) == Worker(rank, 3, "tf.distribute")


@pytest.mark.long
def test_another_backend_beside_tensorflow(out_dir):
    wait_for(start("other_backend", out_dir, KERAS_BACKEND="torch"))
    trial = smhook.create_trial(out_dir)
    assert values(trial, "loss", smhook.modes.TRAIN).tolist() == [1, 1, 100]
    assert trial.tensor("net/fc/kernel").steps(smhook.modes.TRAIN) == [0, 1, 2]
    assert trial.tensor("net_output_0").steps(smhook.modes.PREDICT) == [0]
    assert trial.tensor("gradient/net/fc/kernel").steps(smhook.modes.TRAIN) == [0, 1, 2]
    assert notices(trial) == []


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
@pytest.mark.long
def test_a_small_loss_after_large_ones_is_the_batchs_own(tmp_path, backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    wait_for(start("small_losses", tmp_path, KERAS_BACKEND=backend))
    runs = [smhook.create_trial(run) for run in tmp_path.iterdir()]
    assert len(runs) >= 2
    for trial in runs:
        for mode in trial.modes():
            assert values(trial, "loss", mode) == pytest.approx([3e6, 9e-4, 7e-4], rel=1e-6)


def test_without_tensorflow_the_error_names_the_extra():
    done = run_python("import sys; sys.modules['tensorflow'] = None; import smhook_tf")
    assert "[tensorflow]" in done.stderr.splitlines()[-1]


@pytest.mark.long
def test_the_example_finds_its_planted_fault(tmp_path):
    command = [sys.executable, ROOT / "examples/keras_digits.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert smhook.check(tmp_path / "healthy").findings == []
    finding = smhook.check(tmp_path / "faulty").findings[0]
    assert (finding.rule, finding.layer) == ("dead_relu", "hidden")
