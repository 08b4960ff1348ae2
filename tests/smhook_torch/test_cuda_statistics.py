"""Statistics on a real GPU. Other files take CPU tensors through the same code."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch import nn

from smhook import create_trial
from smhook.values import statistics
from smhook_torch.tensors.backend import TorchBackend
from smhook_torch.tensors.sampling import sample_of
from tests.smhook_torch.helpers import assert_same_weights, hook_on, seeded
from tests.smhook_torch.test_backend import in_double, samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
DEVICE = "cuda"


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
    rows = measured([each.to(DEVICE) for each in tensors], tuple(columns))
    for index, (tensor, row) in enumerate(zip(tensors, rows, strict=True)):
        expected = statistics.measure(in_double(tensor), columns)
        typical = np.nan_to_num(expected[columns.index("abs_mean")], posinf=0)
        for column, value, truth in zip(columns, row, expected, strict=True):
            slack = (1e-6 if column == "mean" else 1e-12) * typical
            assert value == pytest.approx(truth, rel=1e-5, abs=slack, nan_ok=True), (index, column)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_extra_memory_is_under_64_mb(dtype):
    tensors = [torch.ones(shape, dtype=dtype, device=DEVICE) for shape in [(50_257, 768), (768,)]]
    tensors.append(tensors[0][:, :300])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rows = measured([*tensors, sample_of(tensors[0])])
    assert torch.cuda.max_memory_allocated() - before < 64e6
    assert rows[:, statistics.HEALTH.index("mean")].tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_sample_finds_one_nan_with_no_wait(dtype):
    output = torch.randn(64, 64, 56, 56, dtype=dtype, device=DEVICE)
    output.view(-1)[1] = math.nan
    with no_waiting(), torch.autocast(DEVICE):
        sample = sample_of(output)
    assert measured([sample])[0, statistics.HEALTH.index("nans")] == 1


def test_mixed_precision_is_measured_and_trains_as_without_the_hook(out_dir):
    def make():
        return nn.Sequential(nn.Linear(64, 512), nn.ReLU(inplace=True), nn.Linear(512, 3)).to(
            DEVICE
        )

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                model(x).float().square().mean().backward()
            before = model[0].weight.detach().clone()
            optimizer.step()
        return (model[0].weight - before).norm().item()

    plain, hooked, x = seeded(make), seeded(make), torch.randn(256, 64, device=DEVICE)
    change = train(plain)
    with hook_on(out_dir, hooked):
        train(hooked)
    assert_same_weights(plain, hooked)
    trial = create_trial(out_dir)
    stored = trial.tensor("update/Sequential_0.weight").reduction_value(2, "l2")
    assert stored == pytest.approx(change, rel=1e-5)
    assert trial.tensor("0_output_0").reduction_value(2, "min") < 0


def test_a_job_that_only_just_fits_still_fits(out_dir):
    """AMSGrad's first update takes four times the weights, of which the copy is a quarter."""
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8))).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, amsgrad=True, foreach=True)
    x, size = torch.randn(2, 4096, device=DEVICE), sum(each.nbytes for each in model.parameters())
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
    trial = create_trial(out_dir)
    assert trial.tensor("gradient/Sequential_0.weight").steps() == [0, 1]
    assert "no room for updates" in [note.data["key"] for note in trial.notes("notice")]
