"""Measured times are compared with what the planted sleeps really took."""

import json
import re
import time
import types
from statistics import median

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import smhook
from smhook.profiler import breakdown
from smhook.rules import check
from smhook_torch.profiling.device import EventClock
from tests.helpers import notices, run_python
from tests.profiler.helpers import findings
from tests.smhook_torch import helpers
from tests.smhook_torch.profiling.jobs import Samples, Sleepy, profiled, sleep, train


def seconds(trial, phase):
    return helpers.series(trial, f"profile/{phase}")


def assert_measured(trial, phase, slept):
    """By the median step, since on a busy machine any one of them can lose its core."""
    ratios = [found / true for found, true in zip(seconds(trial, phase), slept, strict=True)]
    assert 0.99 < median(ratios) < 1.1, (phase, ratios)


def test_each_delay_lands_in_its_phase(out_dir):
    updating, logging = [], []

    class SlowSGD(torch.optim.SGD):
        def step(self):
            updating.append(sleep(0.1))

    model = Sleepy(forward=0.12, backward=0.16)
    optimizer, loading = SlowSGD(model.parameters()), []
    with profiled(out_dir, model):
        for inputs, _, slept in DataLoader(Samples(5, 0.14)):
            model(inputs).backward()
            optimizer.step()
            loading.append(float(slept))
            logging.append(sleep(0.11))
    trial = smhook.create_trial(out_dir)

    planted = {"data_wait": loading, **model.slept, "optimizer": updating, "other": logging}
    for phase, slept in planted.items():
        assert_measured(trial, phase, slept)
    parts = np.sum([seconds(trial, phase) for phase in (*planted, "smhook")], axis=0)
    assert parts.tolist() == pytest.approx(seconds(trial, "step"))
    assert np.diff(seconds(trial, "start")).tolist() == pytest.approx(parts[:-1], abs=1e-5)
    assert min(seconds(trial, "smhook")) > 0


def test_accumulated_batches_and_evaluation(out_dir):
    model = Sleepy()
    optimizer, loading = helpers.sgd(model), []
    with profiled(out_dir, model):
        for index, (inputs, _, slept) in enumerate(DataLoader(Samples(6, 0.1))):
            model(inputs).backward()
            loading.append(float(slept))
            if index % 2:
                optimizer.step()
        model.eval()
        with torch.no_grad():
            for inputs, _, _ in DataLoader(Samples(3, 0.01)):
                model(inputs)
    trial = smhook.create_trial(out_dir)
    assert helpers.modes_of(trial) == "TTTEEE"
    waits = seconds(trial, "data_wait")
    assert all(np.array(waits) >= [*np.reshape(loading, (3, 2)).sum(axis=1), 0.01, 0.01, 0.01])
    assert breakdown(trial, "eval").phases["backward"].total_secs == 0


def test_a_balanced_job_gets_no_finding(out_dir):
    model = Sleepy(forward=0.1, backward=0.1)
    with profiled(out_dir, model):
        train(model, DataLoader(Samples(24), 2, num_workers=1))
    verdicts = check(out_dir, ["dataloader", "step_outlier", "memory_growth"])
    assert (verdicts.findings, verdicts.skipped) == ([], [])


def test_a_leak_is_measured_and_named(out_dir):
    # In a process of its own, whose allocator has no freed memory to hand out again.
    script = """
        import sys, torch
        from tests.smhook_torch.profiling.jobs import Samples, Sleepy, profiled, train
        model, kept = Sleepy(forward=0.012), []
        with profiled(sys.argv[1], model):
            loader = torch.utils.data.DataLoader(Samples(60))
            train(model, loader, lambda: kept.append(torch.ones(500_000)))
    """
    done = run_python(script, out_dir)
    assert done.returncode == 0, done.stderr
    message = findings(out_dir)["memory_growth"].message
    assert float(re.search(r"([\d.]+) MB a step", message)[1]) == pytest.approx(2, rel=0.1)


def test_training_is_unchanged(out_dir):
    def weights(profile):
        model = helpers.seeded(Sleepy)
        with profiled(f"{out_dir}/{bool(profile)}", model, profile=profile):
            for workers in (0, 1):
                train(model, DataLoader(Samples(8), 2, shuffle=True, num_workers=workers))
        return model

    helpers.assert_same_weights(weights({"detailed": True, "python": True}), weights(False))


def window_file(out_dir, ending):
    trial = smhook.create_trial(out_dir)
    (window,) = breakdown(trial).windows
    (name,) = [name for name in window["files"] if name.endswith(ending)]
    return trial.read_attachment(name, window["worker"], window["attempt"])


def test_a_detailed_window_holds_the_operators_of_its_steps(out_dir):
    model = Sleepy()
    with profiled(out_dir, model, profile={"detailed": {"start_step": 2, "num_steps": 3}}):
        train(model, DataLoader(Samples(8)))
    names = [
        event.get("name") for event in json.loads(window_file(out_dir, ".json"))["traceEvents"]
    ]
    assert names.count("aten::linear") == names.count("Optimizer.step#SGD.step") == 3


def test_the_scripts_own_profiler_is_left_alone(out_dir):
    model = Sleepy()
    hook = profiled(out_dir, model, profile={"detailed": True}, strict=False)
    with torch.profiler.profile() as own, hook:
        train(model, DataLoader(Samples(3)))
    assert sum(event.name == "aten::linear" for event in own.events()) == 3
    assert any("running torch.profiler itself" in x for x in notices(smhook.create_trial(out_dir)))


def test_a_pyinstrument_window(out_dir):
    model = Sleepy(forward=0.05)
    with profiled(out_dir, model, profile={"python": {"profiler": "pyinstrument"}}):
        train(model, DataLoader(Samples(2)))
    assert b"_sleep" in window_file(out_dir, "python_stats.json")


def test_an_accelerator_is_timed_by_events_that_are_never_waited_for(out_dir, monkeypatch):
    class Event:
        """Like torch.cuda's, on a device where everything takes 1 ms. It cannot synchronise."""

        def __init__(self, enable_timing):
            self.is_done = False

        def record(self, stream):
            self.at = time.monotonic()

        def query(self):
            self.is_done = time.monotonic() > self.at + 0.03
            return self.is_done

        def elapsed_time(self, later):
            assert later.is_done
            return 1.0

    backend = types.SimpleNamespace(Event=Event, current_stream=str, memory_allocated=lambda x: 7)
    assert EventClock.of(torch.device("cpu")) is EventClock.of(torch.device("mps")) is None
    assert EventClock.of(torch.device("cuda", 1)) is not None
    monkeypatch.setattr(EventClock, "of", lambda device: EventClock(device, backend))
    model = Sleepy(forward=0.02)
    with profiled(out_dir, model):
        train(model, DataLoader(Samples(12)))
    times = breakdown(out_dir)
    assert times.clock == "device" and times.phases["forward"].median_ms <= 1
    assert helpers.series(smhook.create_trial(out_dir), "profile/device/memory")[0] == 7
