"""`diff` on real trainings with the default hook."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
import smhook_torch
from tests.helpers import call_cli


def train(out_dir, seed=0, scale=1, relabel=lambda y: y, lr=0.003, steps=80, loss=F.cross_entropy):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "eps": 1e-7}]
    optimizer = torch.optim.Adam(groups, lr, amsgrad=True)
    with smhook_torch.Hook(out_dir, strict=True) as hook:
        hook.register_module(model)
        for _ in range(steps):
            x = torch.randn(64, 16)
            optimizer.zero_grad()
            loss(model(scale * x), relabel(x[:, :4].argmax(1))).backward()
            optimizer.step()
    return out_dir


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sound"))


def test_another_seed_is_told_as_that(sound, out_dir, capsys):
    result = call_cli(capsys, "diff", sound, train(out_dir, seed=1))
    assert result.stdout.startswith("The runs differ only as two seeds do.")
    assert ["runtime", "seed", "0", "1"] in map(str.split, result.stdout.splitlines())
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("bug", "tensor", "statistic"),
    [
        ({"scale": 4}, "Sequential_input_0", ("l2", "std")),
        ({"relabel": lambda y: y.clamp(max=2)}, "labels", ("share of class 3",)),
        ({"lr": 0.002}, "learning_rate", ("value",)),
    ],
)
def test_a_bug_under_another_seed_leads(sound, out_dir, capsys, bug, tensor, statistic):
    result = smhook.diff(sound, train(out_dir, seed=1, **bug))
    top = result.effects[0]
    assert (result.like_seeds, top.tensor, top.statistic in statistic) == (False, tensor, True)
    assert f"seeds do, most in {tensor}." in call_cli(capsys, "diff", sound, out_dir).stdout


def test_remapped_labels_are_named_under_any_tolerance(sound, out_dir):
    train(out_dir, relabel=lambda y: 3 - y)
    for rtol in (0, 1):
        result = smhook.diff(sound, out_dir, rtol=rtol)
        first = result.first
        assert (first.step, first.kind, first.message) == (0, "label", "the labels differ")
        assert not (result.start_apart or result.like_seeds)


def test_targets_of_a_regression_are_compared_by_their_size(tmp_path):
    a, b = (
        train(
            tmp_path / str(x), relabel=lambda y, x=x: x * F.one_hot(y, 4), loss=F.mse_loss, steps=2
        )
        for x in (0.5, 0.50001)
    )
    assert smhook.diff(a, b).first.kind == "label"
    assert smhook.diff(a, b, rtol=1e-3, regex="label").same


def test_too_few_steps_are_no_sign_of_seeds(sound, out_dir, capsys):
    train(out_dir, seed=1, steps=3)
    assert "too few steps" in call_cli(capsys, "diff", sound, out_dir).stdout


def test_the_optimizers_settings_and_the_last_histograms(sound):
    trial = smhook.create_trial(sound)
    settings = trial.setup()["settings"]
    assert (settings["eps"], settings["eps/1"], settings["amsgrad"]) == (1e-8, 1e-7, "True")
    for name in ("Sequential_2.weight", "gradient/Sequential_2.weight"):
        tensor = trial.tensor(name)
        found = tensor.histograms()
        assert list(found) == [0, 79]
        extremes = [tensor.reduction_value(79, x) for x in ("min", "max")]
        np.testing.assert_allclose(found[79].edges[[0, -1]], extremes, rtol=1e-6)
