"""Two real ranks on gloo, against one process that trains on the same global batches."""

import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest

from smhook import create_trial, modes
from smhook.exceptions import SMHookError
from tests.smhook_torch import distributed_job
from tests.smhook_torch.distributed_job import SELECTED, STEPS, Narrow
from tests.smhook_torch.helpers import hook_on, seeded, series


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [*command, "-m", distributed_job.__name__, str(root)],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    (root / "log").write_text(result.stderr)
    return root


@pytest.fixture(scope="module")
def single(root):
    model = seeded(Narrow)
    with hook_on(root / "single", model, include_collections=SELECTED):
        distributed_job.train(model)
    return create_trial(root / "single")


def of_parameters(trial):
    return trial.tensor_names(regex=r"Narrow_(fc|gain)")


@pytest.mark.parametrize("run", ["ddp", "ddp_all", "fsdp", "replicated", "tensor_parallel"])
def test_whole_tensors_and_the_norm_are_global(root, single, run):
    trial = create_trial(root / run)
    assert of_parameters(trial) == of_parameters(single)
    assert trial.steps(modes.TRAIN) == list(range(STEPS))
    for name in of_parameters(single):
        for step in () if name.startswith("update/") else range(STEPS):
            expected = single.tensor(name).value(step)
            stored = trial.tensor(name).value(step, modes.TRAIN)
            np.testing.assert_allclose(stored, expected, atol=1e-6, strict=True, err_msg=name)
    assert series(trial, "gradient_norm") == pytest.approx(series(single, "gradient_norm"), 1e-5)


def test_statistics_of_shards_are_global(root, single):
    trial = create_trial(root / "statistics")
    for name in of_parameters(single):
        assert trial.tensor(name).shape(2) == single.tensor(name).shape(2)
        for statistic in ("min", "max", "mean", "std", "l2"):
            expected = single.tensor(name).reduction_value(2, statistic)
            assert trial.tensor(name).reduction_value(2, statistic) == pytest.approx(
                expected, abs=1e-6
            )


def test_only_the_chief_writes_unless_all_are_asked_for(root):
    assert create_trial(root / "ddp").workers() == ["worker_0"]
    trial = create_trial(root / "ddp_all")
    assert trial.workers() == ["worker_0", "worker_1"]
    losses = [trial.tensor("loss").value(0, worker=worker) for worker in trial.workers()]
    assert losses[0] != losses[1]


def test_an_fsdp_model_beside_a_ddp_model(root):
    trial = create_trial(root / "both")
    shard, whole = (trial.tensor(f"gradient/{x}_fc1.weight") for x in ("Narrow", "Net"))
    assert shard.info.shard is not None and whole.info.shard is None
    assert shard.value(1).shape == whole.value(1).shape == (8, 4)
    squares = [
        np.square(trial.tensor(x).value(1)).sum() for x in trial.tensor_names(regex="^gradient/")
    ]
    assert series(trial, "gradient_norm")[1] == pytest.approx(np.sqrt(sum(squares)), 1e-5)


def test_one_ranks_part_is_never_shown_as_the_whole(root):
    trial = create_trial(root / "lone")
    for name in ("gradient_norm", "gradient/Narrow_fc1.weight"):
        with pytest.raises(SMHookError):
            trial.tensor(name).value(0)
    assert len(trial.steps(show_incomplete_steps=True)) == STEPS


def test_a_failing_store_on_one_rank_holds_nobody_up(root):
    assert "the store is down" in (root / "log").read_text()
