"""Steps that save nothing take short cuts, which must cost the profile nothing."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import smhook
from smhook.profiler import stored
from smhook_torch.steps.updates import Updates
from tests.profiler.conftest import clock  # noqa: F401
from tests.profiler.helpers import milliseconds, windows
from tests.smhook_torch.profiling.jobs import profiled

STEPS = 220


@pytest.fixture
def run(out_dir, clock, monkeypatch):  # noqa: F811
    """Trains by a clock that moves only when told. Gives the run and the steps that were light."""
    idle, begin_lightly = [], Updates._begin_lightly

    def counting(updates, *arguments):
        if is_light := begin_lightly(updates, *arguments):
            idle.append(updates._recorder.step.global_step)
        return is_light

    monkeypatch.setattr(Updates, "_begin_lightly", counting)

    def collate(samples):
        clock.sleep(1 + samples[0] / 100)
        return torch.ones(1, 4)

    class Model(torch.nn.Linear):
        def forward(self, x):
            clock.sleep(2)
            loss = super().forward(x).sum()
            loss.register_hook(lambda gradient: clock.sleep(3))
            return loss

    class Optimizer(torch.optim.SGD):
        def step(self):
            clock.sleep(4)

    def train(after_step=lambda index: None, **arguments):
        model, schedule = Model(4, 1), smhook.SaveConfig(save_interval=50)
        optimizer = Optimizer(model.parameters())
        with profiled(out_dir, model, health=False, save_config=schedule, **arguments):
            for index, batch in enumerate(DataLoader(range(STEPS), collate_fn=collate)):
                model(batch).backward()
                optimizer.step()
                clock.sleep(5)
                after_step(index)
        return smhook.create_trial(out_dir), idle

    return train


def test_idle_steps_have_exact_phases_and_events(run):
    trial, idle = run()
    assert len(idle) > 100
    assert trial.tensor("loss").steps() == [0, 50, 100, 150, 200]
    assert milliseconds(trial, "data_wait") == [1 + index / 100 for index in range(STEPS)]
    for phase, length in {"forward": 2, "backward": 3, "optimizer": 4, "other": 5}.items():
        assert milliseconds(trial, phase) == [length] * STEPS, phase
    events = np.vstack(list(trial.tensor(stored.EVENTS).values().values()))
    assert events[events[:, 0] == 1, 4].tolist() == list(range(STEPS))
    loads = events[events[:, 0] == stored.LOAD_BATCH]
    assert 1000 * loads[:, 5] == pytest.approx(1 + np.arange(STEPS) / 100)


def test_a_window_opens_and_closes_at_its_steps_among_idle_ones(run):
    trial, idle = run(profile={"python": {"start_step": 170, "num_steps": 3}})
    assert windows(trial) == [("python", 170, 172)]
    assert trial.tensor(stored.IN_WINDOW).steps()[:3] == [170, 171, 172]
    assert len({*range(160, 190)} - {*idle}) <= 8  # the window, its edges and a batch or two


def test_an_edit_of_profilerconfig_json_is_seen_among_idle_steps(run, tmp_path, monkeypatch):
    path = tmp_path / "profilerconfig.json"
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(path))
    monkeypatch.setattr("smhook.profiler.smdebug_config.POLL_SECS", 0)

    def edit(index):
        if index == 179:
            parameters = {"PythonProfilingConfig": '{"NumSteps": 2}', "LocalPath": str(tmp_path)}
            path.write_text(json.dumps({"ProfilingParameters": parameters}))

    assert windows(run(edit)[0]) == [("python", 180, 181)]


def test_a_step_that_ends_before_its_update_leaves_no_phase_open(out_dir, clock):  # noqa: F811
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with profiled(out_dir, model, rules=["default"], on_finding=lambda finding: None):
        for index in range(6):
            model(torch.full((1, 4), float("nan") if index == 3 else 1.0)).sum().backward()
            optimizer.step()
            clock.sleep(5)
    trial = smhook.create_trial(out_dir)
    assert milliseconds(trial, "optimizer") == [0] * 6
    assert milliseconds(trial, "other") == [0, 5, 5, 5, 5, 5]
