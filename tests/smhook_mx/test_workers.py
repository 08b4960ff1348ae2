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

out_dir, case = sys.argv[1:]
net = nets.mlp()
trainer = nets.sgd(net, kvstore="dist_sync", update_on_kvstore=case == "stop")
options = {"on_finding": "stop"} if case == "stop" else {"include_workers": "all"}
steps = 0
try:
    with nets.watching_all(out_dir, net, **options) as hook:
        hook.recorder.ensure_started()
        rank = hook.recorder.worker.rank
        for steps in range(40 if case == "stop" else 2):
            x, y = nets.batch(2 * steps + rank)
            nets.backward(net, x * (np.nan if (steps, rank) == (3, 0) else 1), y)
            np.save(f"{out_dir}-{rank}.npy", net[1].bias.grad().asnumpy())
            trainer.step(2 * nets.ROWS)
except smhook.StopTraining:
    print("stopped before", steps)
mx.nd.waitall()
"""


def launch(out_dir, case):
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
            [sys.executable, "-c", WORKER, out_dir, case],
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


def test_ranks_come_from_the_kvstore_and_gradients_are_summed_over_them(out_dir):
    launch(out_dir, "record")
    trial = smhook.create_trial(out_dir)
    assert trial.workers() == ["worker_0", "worker_1"]
    summed = sum(np.load(f"{out_dir}-{rank}.npy") for rank in (0, 1))
    for worker in trial.workers():
        found = trial.tensor("gradient/net_dense1_bias").value(1, worker=worker)
        assert found == pytest.approx(summed)


def test_all_workers_stop_before_the_same_step(out_dir):
    assert launch(out_dir, "stop") == ["stopped before 5\n"] * 2
    assert smhook.create_trial(out_dir).status == "stopped"
