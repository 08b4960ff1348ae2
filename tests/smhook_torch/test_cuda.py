"""On a real GPU. diagnosis/test_device_waits.py and test_statistics_cost.py use stand-ins."""

import contextlib
import copy
import math
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from smhook.values import statistics
from smhook_torch.tensors.backend import TorchBackend
from smhook_torch.tensors.sampling import sample_of
from tests.smhook_torch.diagnosis.trainings import (
    BAD,
    Net,
    arming,
    batch,
    hooked,
    the_incident,
    train,
)
from tests.smhook_torch.helpers import assert_same_weights, hook_on, seeded
from tests.smhook_torch.test_backend import in_double, samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on_gpu(number):
    return tuple(each.cuda() for each in batch(number))


def step(model, optimizer, data, scaler):
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(data[0]), data[1])).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_quiet_step_does_not_wait_for_its_backward_pass(out_dir, is_scaled):
    model, data = Net().cuda(), on_gpu(0)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(enabled=is_scaled)
    with hooked(out_dir, model):
        for _ in range(BAD):
            step(model, optimizer, data, scaler)
        model.stem.weight.register_hook(lambda gradient: torch.cuda._sleep(2_000_000_000))
        step(model, optimizer, data, scaler)
        model(data[0])
        assert not torch.cuda.current_stream().query()
    assert len(smhook.create_trial(out_dir).tensor("gradient_norm").steps()) == BAD + 1


def test_weights_are_unchanged_and_norms_are_right(out_dir):
    models = [Net().cuda().eval()]
    models.append(copy.deepcopy(models[0]))
    for folder, model in zip((None, out_dir), models, strict=True):
        train(folder, model, data=on_gpu, parts=2)
    assert all(map(torch.equal, *(each.parameters() for each in models)))
    norm = float(nn.utils.get_total_norm([each.grad for each in models[0].parameters()]))
    stored = smhook.create_trial(out_dir).tensor("gradient_norm")
    assert stored.value(stored.steps()[-1]) == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "kept", "expected"),
    [
        ("log", "summary", ("forward", "block.trap")),
        ("sqrt_at_0", "summary", ("unknown", "block.norm")),
        ("sqrt_at_0", "full", ("backward", "block.trap")),
    ],
)
def test_the_first_nan(out_dir, fault, kept, expected):
    model = Net().cuda()
    train(out_dir, model, arming(model.block.trap, fault), data=on_gpu, incidents=kept)
    assert the_incident(out_dir) == (BAD, *expected)


def test_bad_targets_are_the_batchs(out_dir):
    def data(number):
        x = on_gpu(number)[0]
        return x, x[:, :4] * (math.nan if number == BAD else 1)

    train(out_dir, Net().cuda(), data=data, loss_of=F.mse_loss)
    assert the_incident(out_dir)[:2] == (BAD, "batch")


def test_the_timer_commits_a_step_during_a_graphs_capture(out_dir):
    model, values = Net().cuda(), torch.zeros(4, device="cuda")
    optimizer, graph = torch.optim.SGD(model.parameters()), torch.cuda.CUDAGraph()
    with hooked(out_dir, model, flush_secs=2):
        step(model, optimizer, on_gpu(0), torch.amp.GradScaler(enabled=False))
        with torch.cuda.graph(graph):
            values += 1
            time.sleep(3)
        assert smhook.create_trial(out_dir).steps() == [0]
    graph.replay()
    assert values.tolist() == [1] * 4


@contextlib.contextmanager
def no_waiting():
    """PyTorch raises at a read, and at a copy from memory that is not pinned."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def measured(tensors, columns=statistics.HEALTH):
    backend = TorchBackend()
    with no_waiting():
        pending = backend.reduce(tensors, columns)
    return backend.fetch([pending])[0]


@pytest.mark.parametrize("size", [7, 200_003, 7_000_001])
def test_statistics_equal_the_float64_reference_with_no_wait(size):
    tensors = [each for each in samples(size) if not each.is_sparse]  # coalescing waits
    columns = [*statistics.HEALTH, "abs_min", "abs_std"]
    rows = measured([each.cuda() for each in tensors], tuple(columns))
    for index, (tensor, row) in enumerate(zip(tensors, rows, strict=True)):
        expected = statistics.measure(in_double(tensor), columns)
        typical = np.nan_to_num(expected[columns.index("abs_mean")], posinf=0)
        for column, value, truth in zip(columns, row, expected, strict=True):
            slack = (1e-6 if column == "mean" else 1e-12) * typical
            assert value == pytest.approx(truth, rel=1e-5, abs=slack, nan_ok=True), (index, column)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_extra_memory_is_under_64_mb(dtype):
    tensors = [torch.ones(shape, dtype=dtype, device="cuda") for shape in [(50_257, 768), (768,)]]
    tensors.append(tensors[0][:, :300])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rows = measured([*tensors, sample_of(tensors[0])])
    assert torch.cuda.max_memory_allocated() - before < 64e6
    assert rows[:, statistics.HEALTH.index("mean")].tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_sample_finds_one_nan_with_no_wait(dtype):
    output = torch.randn(64, 64, 56, 56, dtype=dtype, device="cuda")
    output.view(-1)[1] = math.nan
    with no_waiting(), torch.autocast("cuda"):
        sample = sample_of(output)
    assert measured([sample])[0, statistics.HEALTH.index("nans")] == 1


def test_mixed_precision_is_measured_and_trains_as_without_the_hook(out_dir):
    def make():
        return nn.Sequential(nn.Linear(64, 512), nn.ReLU(inplace=True), nn.Linear(512, 3)).to(
            "cuda"
        )

    def fit(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                model(x).float().square().mean().backward()
            before = model[0].weight.detach().clone()
            optimizer.step()
        return (model[0].weight - before).norm().item()

    plain, watched, x = seeded(make), seeded(make), torch.randn(256, 64, device="cuda")
    change = fit(plain)
    with hook_on(out_dir, watched):
        fit(watched)
    assert_same_weights(plain, watched)
    trial = smhook.create_trial(out_dir)
    stored = trial.tensor("update/Sequential_0.weight").reduction_value(2, "l2")
    assert stored == pytest.approx(change, rel=1e-5)
    assert trial.tensor("0_output_0").reduction_value(2, "min") < 0


def test_a_job_that_only_just_fits_still_fits(out_dir):
    """AMSGrad's first update takes four times the weights, of which the copy is a quarter."""
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8))).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, amsgrad=True, foreach=True)
    x, size = torch.randn(2, 4096, device="cuda"), sum(each.nbytes for each in model.parameters())
    model(x).sum().backward()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 4.5 * size
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with hook_on(out_dir, model):
            for _ in range(2):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("gradient/Sequential_0.weight").steps() == [0, 1]
    assert "no room for updates" in [note.data["key"] for note in trial.notes("notice")]
