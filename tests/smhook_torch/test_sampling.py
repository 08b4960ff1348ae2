"""Layers' outputs under `health`: measured together, and sampled if they are large."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import smhook
from smhook.rules.builtin import ExplodingTensor
from smhook.values import statistics
from smhook.values.statistics import HEALTH
from smhook_torch.tensors import devices
from smhook_torch.tensors.backend import TorchBackend
from smhook_torch.tensors.sampling import sample_of
from tests.smhook_torch.helpers import hook_on, seeded

NOISE = torch.randn(8, 32, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["host", "accelerator"])
def route(request, monkeypatch):
    monkeypatch.setattr(devices, "is_on_host", lambda tensor: request.param == "host")


def with_one(value, among=NOISE):
    """At a place that no sample has."""
    tensor = among.clone()
    tensor.view(-1)[1] = value
    return tensor


def truth_of(tensor):
    return dict(zip(HEALTH, statistics.measure(tensor.double().numpy(), HEALTH), strict=True))


def estimates_of(tensors):
    backend = TorchBackend()
    (rows,) = backend.fetch([backend.reduce(list(map(sample_of, tensors)), HEALTH)])
    return [dict(zip(HEALTH, row, strict=True)) for row in rows]


def test_extremes_and_norms_are_true_and_the_rest_is_near(route):
    by_channel = NOISE + torch.arange(32.0).view(32, 1, 1)
    tensors = [NOISE, NOISE.relu(), 100 + 0.003 * NOISE, with_one(3000), NOISE * 0, by_channel]
    tensors += [by_channel.contiguous(memory_format=torch.channels_last), NOISE.view(-1)[:-1]]
    tensors += [(NOISE * 1e4).half(), NOISE.bfloat16(), NOISE.double()]
    for index, found in enumerate(estimates_of(tensors)):
        truth = truth_of(tensors[index])
        assert [found[x] for x in ("min", "max", "nans", "infs")] == [
            truth[x] for x in ("min", "max", "nans", "infs")
        ]
        assert found["l2"] == pytest.approx(truth["l2"], rel=1e-5), index
        assert found["zeros"] == pytest.approx(truth["zeros"], abs=0.02 * NOISE.numel())
        for column in ("mean", "std", "abs_mean"):
            assert found[column] == pytest.approx(truth[column], abs=0.04 * truth["std"]), index


def test_squares_that_leave_float32_give_an_estimate_of_the_norm(route):
    tensors = [NOISE * 1e30, NOISE * 1e-30]
    for tensor, found in zip(tensors, estimates_of(tensors), strict=True):
        assert found["l2"] == pytest.approx(truth_of(tensor)["l2"], rel=0.03, abs=0)


def test_one_value_that_is_not_finite_shows_as_it_does_unsampled(route):
    tensors = [with_one(value) for value in (math.nan, math.inf, -math.inf)]
    for tensor, found in zip(tensors, estimates_of(tensors), strict=True):
        np.testing.assert_equal(found, truth_of(tensor))


def test_a_sparse_output_never_passes_for_zeros(route):
    (found,) = estimates_of([with_one(2.0, among=NOISE * 0)])
    assert (found["max"], found["l2"], found["zeros"]) == (2, 2, NOISE.numel() - 1)
    assert found["abs_mean"] > 0 and found["std"] > 0


class Spoils(nn.Module):
    is_on = False

    def forward(self, x):
        return x + with_one(math.nan, among=torch.zeros_like(x)) if self.is_on else x + 0


def wide():
    return nn.Sequential(nn.Linear(4, 300), Spoils(), nn.ReLU(inplace=True), nn.Linear(300, 2))


def run(out_dir, rows=256, spoilt_at=None, rate=0.1, **arguments):
    """Returns the first layer's output at step 0."""
    model = seeded(wide)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=rate), torch.randn(rows, 4)
    first = model[0](x).detach()
    with hook_on(out_dir, model, **arguments):
        for step in range(3):
            model[1].is_on = step == spoilt_at
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return first


def stored(out_dir, name, column, step=0):
    steps = smhook.create_trial(out_dir).with_health().iter_steps()
    return list(steps)[step].statistic(name, column)


@pytest.mark.parametrize("rows", [8, 256])
def test_an_output_is_measured_as_it_was_before_the_next_layer_changed_it(route, out_dir, rows):
    first = run(out_dir, rows)
    assert stored(out_dir, "1_output_0", "min") == first.min() < 0
    assert smhook.create_trial(out_dir).tensor("1_output_0").shape(0) == (rows, 300)


def test_the_layer_that_made_one_nan_is_named_from_statistics_alone(route, out_dir):
    run(out_dir, spoilt_at=2, incidents="off")
    assert [stored(out_dir, f"{layer}_output_0", "nans", 2) for layer in "01"] == [0, 1]
    (finding,) = smhook.check(out_dir, [ExplodingTensor(tensor_regex="_output_")]).findings
    assert (finding.rule, finding.step, finding.layer) == ("exploding_tensor", 2, "1")


def test_a_selection_is_exact_and_does_not_differ_from_the_sample(tmp_path):
    default, chosen, whole, faster = (str(tmp_path / name) for name in "abcd")
    mean = run(default).double().mean().item()
    run(chosen, include_regex=["0_output"], reduction_config=smhook.ReductionConfig(["mean"]))
    run(whole, include_regex=["0_output"])
    run(faster, rate=0.2)
    assert stored(default, "0_output_0", "mean") != pytest.approx(mean, rel=1e-5)
    assert stored(chosen, "0_output_0", "mean") == pytest.approx(mean, rel=1e-5)
    assert smhook.diff(default, chosen).same and smhook.diff(default, whole).same
    assert smhook.diff(default, faster, rtol=1e-4, regex="0_output").first.step == 1


def test_outputs_before_a_layer_that_raised_are_stored(out_dir):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(5, 2))
    with hook_on(out_dir, model), pytest.raises(RuntimeError):
        model(torch.ones(2, 4))
    assert stored(out_dir, "0_output_0", "max") == model[0](torch.ones(2, 4)).max()
