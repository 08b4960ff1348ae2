import pytest
import torch

import smhook
from tests.helpers import run_python
from tests.smhook_torch.diagnosis.trainings import Net, train


def test_an_uncaught_exception_leaves_the_step_layer_and_input_shapes(out_dir):
    script = """
        import sys, torch, smhook_torch
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        smhook_torch.Hook(sys.argv[1]).register_module(model)
        for step in range(20):
            optimizer.zero_grad()
            model(torch.rand(4, 7 if step == 12 else 8)).sum().backward()
            optimizer.step()
    """
    assert "shapes cannot be multiplied" in run_python(script, out_dir).stderr
    (note,) = smhook.create_trial(out_dir).notes("last_step")
    data = note.data
    assert (data["mode"], data["step"], data["phase"]) == ("TRAIN", 12, "forward")
    assert (data["layer"], data["layer_type"]) == ("1", "Linear")
    assert [(each["shape"], each["dtype"]) for each in data["inputs"]] == [
        ([4, 7], "torch.float32")
    ]
    assert data["exception"].startswith("RuntimeError: mat1 and mat2")


def test_an_exception_between_steps(out_dir):
    def plant(step, part, x):
        return ([x] * 3)[step]

    with pytest.raises(IndexError):
        train(out_dir, Net(), plant)
    (note,) = smhook.create_trial(out_dir).notes("last_step")
    assert (note.data["step"], note.data["phase"], note.data["layer"]) == (2, "script", None)
    assert note.data["finished"]
    assert 0 < float(note.data["loss"]) < 5


def test_an_exception_in_the_backward_pass(out_dir):
    model = Net()
    model.block.trap.armed = torch.exp  # whose result the next layer overwrites
    with pytest.raises(RuntimeError, match="inplace"):
        train(out_dir, model)
    (note,) = smhook.create_trial(out_dir).notes("last_step")
    assert (note.data["step"], note.data["phase"], note.data["finished"]) == (0, "backward", False)


def test_a_job_that_ends_well_leaves_none(out_dir):
    train(out_dir, Net(), steps=2)
    assert smhook.create_trial(out_dir).notes("last_step") == []
