"""A real scheduler, server and two workers, on loopback."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import smhook

WORKER = """
import sys
import mxnet as mx, numpy as np, smhook
from tests.smhook_mx import nets

out_dir = sys.argv[1]
net = nets.mlp()
trainer = nets.sgd(net, kvstore="dist_sync", update_on_kvstore=False)
options = {"include_workers": "all", "on_finding": "stop", "rules": ["exploding_tensor"]}
try:
    with nets.watching_all(out_dir, net, **options) as hook:
        hook.recorder.ensure_started()
        rank = hook.recorder.worker.rank
        for steps in range(40):
            x, y = nets.batch(2 * steps + rank)
            nets.backward(net, x * (np.nan if (steps, rank) == (3, 1) else 1), y)
            if steps == 1:
                np.save(f"{out_dir}-{rank}.npy", net[1].bias.grad().asnumpy())
            trainer.step(2 * nets.ROWS)
except smhook.StopTraining:
    print("stopped before", steps)
mx.nd.waitall()
"""


def launch(out_dir):
    """What each worker printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    group = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, out_dir],
            env=os.environ | group | {"DMLC_ROLE": role},
            stdout=subprocess.PIPE,
            text=True,
        )
        for role in ("worker", "worker", "server", "scheduler")
    ]
    try:
        printed = [process.communicate(timeout=240)[0] for process in processes[:2]]
        assert [process.returncode for process in processes[:2]] == [0, 0]
        return printed
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_workers_have_their_ranks_and_summed_gradients_and_stop_together(out_dir):
    assert launch(out_dir) == ["stopped before 5\n"] * 2
    trial = smhook.create_trial(out_dir)
    assert trial.status == "stopped"
    assert trial.workers() == ["worker_0", "worker_1"]
    summed = sum(np.load(f"{out_dir}-{rank}.npy") for rank in (0, 1))
    for worker in trial.workers():
        found = trial.tensor("gradient/net_dense1_bias").value(1, worker=worker)
        assert found == pytest.approx(summed)
