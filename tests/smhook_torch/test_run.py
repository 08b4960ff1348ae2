"""`smhook run` on unchanged PyTorch scripts."""

import os
import pathlib
import subprocess
import sys
import textwrap

import pytest

import smhook
from smhook import modes
from tests.helpers import run_cli, run_python

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"

LOOP = """
import os, sys, torch
from torch import nn

def train(wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
    call, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(25):
        x = torch.randn(16, 4)
        loss = nn.functional.mse_loss(call(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(repr(loss.item()))
"""


def run(tmp_path, ending, *before):
    (tmp_path / "train.py").write_text(LOOP + textwrap.dedent(ending))
    result = run_cli("run", *before, "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return result


def test_the_demo_names_its_planted_bug(out_dir):
    result = run_cli("run", "--out-dir", out_dir, EXAMPLES / "planted_bug.py")
    assert result.returncode == 0
    assert all(line.startswith("epoch") for line in result.stdout.splitlines())
    assert "error: exploding_tensor in standardize" in result.stderr
    assert f"Run: {out_dir}" in result.stderr
    (finding,) = smhook.check(out_dir).findings
    losses = smhook.create_trial(out_dir).tensor("loss").series("nans", modes.TRAIN)
    assert finding.step == losses.steps[losses.values.argmax()] > 100


def test_it_records_from_the_first_step_and_leaves_training_and_torch_alone(tmp_path):
    ending = """
        train()
        assert nn.Module.__call__ is nn.Module._wrapped_call_impl
        assert not {"tensorflow", "keras", "xgboost"} & set(sys.modules)
    """
    result = run(tmp_path, ending)
    (folder,) = tmp_path.glob("runs/train-*")
    trial = smhook.create_trial(folder)
    assert trial.tensor("loss").steps(modes.TRAIN) == list(range(25))
    assert trial.tensor("gradient/Sequential_0.weight").steps()[0] == 0
    assert trial.tensor("loss").value(24) == float(result.stdout)
    assert run_python(LOOP + "train()").stdout == result.stdout


def test_it_finds_the_model_behind_a_direct_forward_call(tmp_path):
    run(tmp_path, "train(lambda model: model.forward)", "--out-dir", "run")
    assert smhook.create_trial(tmp_path / "run").tensor("Sequential_3.bias").steps()[:2] == [0, 1]


def test_a_compiled_model(tmp_path):
    ending = "train(lambda model: torch.compile(model, backend='eager', fullgraph=True))"
    run(tmp_path, ending, "--out-dir", "run")
    assert smhook.create_trial(tmp_path / "run").tensor("loss").steps() == list(range(25))


@pytest.mark.long
def test_a_process_that_the_script_spawns(tmp_path):
    ending = """
        if __name__ == "__main__":
            process = torch.multiprocessing.get_context("spawn").Process(target=train)
            process.start()
            process.join()
    """
    assert run(tmp_path, ending, "--out-dir", "run").stderr.count("Run: ") == 1
    assert smhook.create_trial(tmp_path / "run").tensor("loss").steps() == list(range(25))


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.long
def test_under_torchrun(tmp_path, is_outside):
    (tmp_path / "train.py").write_text(
        f"{LOOP}\ntorch.distributed.init_process_group('gloo')\n"
        "train(nn.parallel.DistributedDataParallel)\ntorch.distributed.destroy_process_group()"
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    smhook_run = ["-m", "smhook", "run"]
    command = smhook_run + torchrun if is_outside else torchrun + smhook_run
    result = subprocess.run(
        [sys.executable, *command, "train.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr.count("Run: ")) == (0, 1), result.stderr
    (folder,) = tmp_path.glob("runs/*")
    trial = smhook.create_trial(folder)
    assert [attempt.world_size for attempt in trial.attempts()] == [2]
    assert trial.tensor("loss").steps() == list(range(25))
    assert trial.has_tensor("gradient/Sequential_0.weight")


def test_a_script_with_its_own_hook_is_left_alone(tmp_path):
    ending = """
        import smhook_torch
        hook = smhook_torch.Hook("own")
        train(lambda model: hook.register_module(model) or model)
    """
    assert "made its own hook" in run(tmp_path, ending, "--out-dir", "run").stderr
    assert not (tmp_path / "run").exists()
    assert len(smhook.create_trial(tmp_path / "own").steps()) == 25
