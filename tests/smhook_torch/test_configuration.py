import time

import torch
from torch import nn

import smhook_torch
from smhook import modes
from smhook.job.config_watch import ConfigWatch
from tests.smdebug_runs import SAMPLES


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu = nn.Linear(2, 2), nn.ReLU()

    def forward(self, x):
        return self.relu(self.fc(x))


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()


def test_the_sample_saves_exactly_the_steps_that_it_describes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = SAMPLES / "configs" / "debughookconfig_pytorch.json"
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(sample))
    model = Net()
    with smhook_torch.get_hook() as hook:
        hook.register_module(model)
        train(model, 101)
        model.eval()
        with torch.no_grad():
            for _ in range(11):
                model(torch.randn(4, 2))
    trial = smhook_torch.create_trial("debug-output/tensors")
    saved = {
        name: [trial.tensor(name).steps(mode) for mode in (modes.TRAIN, modes.EVAL)]
        for name in trial.tensor_names()
    }
    assert saved == {
        "loss": [list(range(0, 101, 5)), []],
        "Net_fc.weight": [[0, 50, 100], [0, 10]],
        "gradient/Net_fc.weight": [[1, 2, 3, 50, 100], []],
        "gradient/Net_fc.bias": [[1, 2, 3, 50, 100], []],
        "relu_output_0": [[0, 50, 100], [0, 10]],
    }


def test_an_edit_starts_saving_tensors_and_the_profiler(tmp_path):
    path, model = tmp_path / "smhook.toml", Net()
    path.write_text('include_collections = ["losses"]')
    with smhook_torch.Hook(tmp_path / "run", config_file=path) as hook:
        hook.register_module(model)
        train(model, 3)
        path.with_suffix(".new").write_text(
            'save_interval = 1\nprofile = true\ninclude_collections = "gradients, outputs"'
        )
        path.with_suffix(".new").replace(path)
        deadline = time.monotonic() + 60
        while (
            hook.recorder.listeners.find(ConfigWatch)._edits.empty() and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        train(model, 3)
    trial = smhook_torch.create_trial(tmp_path / "run")
    for name in ("gradient/Net_fc.weight", "relu_output_0"):
        assert trial.tensor(name).steps() == [3, 4, 5]
    timed = {step for info in trial.infos("timing") for step in trial.tensor(info.name).steps()}
    assert {4} <= timed <= {3, 4, 5}
