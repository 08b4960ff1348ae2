import sys
import threading
import time
import types

import numpy as np
import pytest

import smhook
from smhook.profiler import breakdown, stored, system
from smhook.rules import check
from smhook.rules.profiled import RULES, Dataloader, MaxInitializationTime
from tests.helpers import notices, record
from tests.profiler.helpers import Loop, findings

GPU_RULES = {
    "cpu_bottleneck",
    "io_bottleneck",
    "low_gpu_utilization",
    "load_balancing",
    "batch_size",
}
MB = 1e6


@pytest.fixture
def memory(monkeypatch):
    """The process's resident bytes, as the profiler will read them."""
    memory = types.SimpleNamespace(bytes=500 * MB)
    monkeypatch.setattr(system.ResidentMemory, "read", lambda self: memory.bytes)
    return memory


@pytest.fixture
def loop(out_dir, clock, memory):
    return Loop(out_dir, clock, profile={"sample_secs": 3600})


def test_a_balanced_job_passes_and_what_has_no_data_is_skipped(loop):
    loop.step(data_wait=5000, forward=3000)
    verdicts = check(loop.run(40).close())
    assert verdicts.findings == []
    assert {"dataloader", "step_outlier", "memory_growth", "max_initialization_time"} <= set(
        verdicts.passed
    )
    assert GPU_RULES | {"straggler"} <= {each.rule for each in verdicts.skipped}


def test_all_are_skipped_without_a_profile(out_dir):
    with smhook.BaseHook(out_dir) as hook:
        record(hook, {"loss": np.float64(1)})
    verdicts = check(out_dir, RULES)
    assert [each.rule for each in verdicts.skipped] == [rule.name for rule in RULES]
    assert all("profile=True" in each.reason for each in verdicts.skipped)


def test_dataloader_names_the_step_where_the_wait_begins(loop):
    trial = loop.run(10).run(20, data_wait=66).close()
    (finding,) = findings(trial).values()
    assert (finding.rule, finding.step, finding.severity) == ("dataloader", 10, "warning")
    assert not findings(trial, [Dataloader(threshold=0.9)])


def test_dataloader_finds_a_slow_stretch_in_a_long_run(loop):
    trial = loop.run(30).run(20, data_wait=66).run(100).close()
    assert findings(trial, [Dataloader(window=20)])["dataloader"].step == 30


def test_dataloader_ignores_evaluation_and_tiny_waits(loop):
    for _ in range(20):
        loop.step(smhook.modes.EVAL, data_wait=500)
        loop.step(data_wait=1, forward=0.2, backward=0.2, optimizer=0.1)
    assert not findings(loop.close())


def test_dataloader_is_skipped_where_no_wait_was_seen(loop):
    assert check(loop.run(20, data_wait=0).close(), [Dataloader]).skipped


@pytest.mark.parametrize(
    ("workers", "load", "collate", "advice"),
    [
        (0, 0.030, 0.001, "97% of it in the dataset. Raise num_workers from 0 to 1"),
        (1, 900.0, 810.0, "90% of it in collate_fn. Make collate_fn faster"),
        (8, 0.030, 0.001, "handing batches over"),
    ],
)
def test_dataloaders_advice(loop, workers, load, collate, advice):
    loop.profiler.describe_loader(num_workers=workers)
    loop.profiler.sources.append(lambda: np.array([(stored.LOAD_BATCH, 0, load, 1, 0, collate)]))
    assert advice in findings(loop.run(10, data_wait=30).close())["dataloader"].advice


def test_workers_that_start_each_epoch_are_input_bound_and_no_outliers(loop):
    for _ in range(4):
        loop.profiler.loader_starts_workers()
        loop.run(1, data_wait=900).run(9)
    (finding,) = findings(loop.close()).values()
    assert (finding.rule, finding.step) == ("dataloader", 10)
    assert "persistent_workers=True" in finding.advice


@pytest.mark.parametrize("phase", ["data_wait", "forward", "other"])
def test_step_outlier_names_the_step_and_phase(loop, phase):
    (finding,) = findings(loop.run(30).run(1, **{phase: 800}).run(30).close()).values()
    assert (finding.rule, finding.step) == ("step_outlier", 30)
    assert f"mostly in {phase}" in finding.message


def test_step_outlier_spares_a_hiccup_saving_and_windows(out_dir, clock, memory):
    loop = Loop(out_dir, clock, profile={"python": {"start_step": 20}})
    loop.run(10).run(1, forward=150).run(9).run(1, forward=5000).run(10)
    loop.recorder.guard("saving", clock.sleep)(5000)
    assert not findings(loop.run(10).close())


@pytest.mark.parametrize(
    ("megabytes", "leaks"),
    [
        (lambda step: 2 * step + 30 * (step % 7), True),
        (lambda step: 0.01 * step, False),
        (lambda step: 4 * min(step, 100), False),
        (lambda step: 900 * (step > 150), False),
        (lambda step: 10 * (step % 40), False),
    ],
    ids=["leak under garbage", "slight", "a cache fills", "one jump", "collected"],
)
def test_memory_growth(loop, memory, megabytes, leaks):
    for step in range(300):
        memory.bytes = (500 + megabytes(step)) * MB
        loop.step()
    found = findings(loop.close())
    assert set(found) == ({"memory_growth"} if leaks else set())
    assert not leaks or "grows by 2.0 MB a step" in found["memory_growth"].message


def test_memory_growth_over_more_steps_than_it_keeps(loop, memory):
    for step in range(1500):
        memory.bytes = (500 + 0.05 * step) * MB
        loop.step()
    assert "50.0 kB a step" in findings(loop.close())["memory_growth"].message


def test_max_initialization_time(loop):
    trial = loop.run(1, data_wait=21 * 60_000).run(2).close()
    assert findings(trial)["max_initialization_time"].step == 0
    assert not findings(trial, [MaxInitializationTime(threshold=60)])


def sampled(loop, gpus, cpu=30, iowait=0, memory=lambda sample: 80):
    """A run with 60 made-up samples. Each of `gpus` is a cycle of utilisations."""
    loop.run(2)
    for sample in range(60):
        loop.step()
        if sample % 5 == 0:
            times = [time.time() + 100 + sample + each for each in range(5)]
            loop.plant(stored.SYSTEM, [(at, cpu, iowait, *[0] * 6) for at in times])
            rows = [
                (at, index, cycle[(sample + offset) % len(cycle)], memory(sample) * 1e8, 1e10)
                for offset, at in enumerate(times)
                for index, cycle in enumerate(gpus)
            ]
            loop.plant(stored.GPUS, rows)
    return loop.close()


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ({"gpus": [[95, 90], [85]]}, set()),
        ({"gpus": [[5]], "cpu": 99}, {"cpu_bottleneck", "low_gpu_utilization"}),
        ({"gpus": [[5]], "iowait": 70}, {"io_bottleneck", "low_gpu_utilization"}),
        ({"gpus": [[40]]}, {"low_gpu_utilization"}),
        ({"gpus": [[40]], "memory": lambda sample: 20}, {"batch_size", "low_gpu_utilization"}),
        ({"gpus": [[95], [75, 40]]}, {"load_balancing"}),
        ({"gpus": [[95], [0]], "memory": lambda sample: 1}, set()),
        ({"gpus": [[95]], "memory": lambda sample: 20 + sample}, {"memory_growth"}),
    ],
)
def test_gpu_rules(loop, samples, expected):
    trial = sampled(loop, **samples)
    assert set(findings(trial)) == expected
    assert {each.rule for each in check(trial, RULES).skipped} <= {"straggler", "load_balancing"}


def test_a_gpu_that_swings_is_only_information(loop):
    assert findings(sampled(loop, [[99, 99, 0]]))["low_gpu_utilization"].severity == "info"


def test_nvml_is_sampled_for_the_visible_gpus(out_dir, monkeypatch):
    asked = threading.Semaphore(0)
    nvml = types.SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUtilizationRates=lambda x: (
            asked.release() or types.SimpleNamespace(gpu=10 * x)
        ),
        nvmlDeviceGetMemoryInfo=lambda x: types.SimpleNamespace(used=9e9, total=1e10),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    loop = Loop(out_dir, profile={"sample_secs": 0.002}).run(2)
    while asked.acquire(blocking=False):
        pass
    assert all(asked.acquire(timeout=60) for _ in range(25))
    trial = loop.run(2).close()

    medians = breakdown(trial).system["worker_0"]
    assert {k: x for k, x in medians.items() if "utilization" in k} == {
        "gpu2_utilization_percent": 20
    }
    assert "GPU 2" in findings(trial)["low_gpu_utilization"].message


def test_a_failing_sampler_is_reported_and_phases_go_on(out_dir, monkeypatch):
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: 1 / 0)
    trial = Loop(out_dir, strict=False).run(3).close()
    assert breakdown(trial).steps == 3
    assert sum("sampling the system failed" in each for each in notices(trial)) == 1
