"""Nobody tells a plain loop's hook that a step is the last."""

import pytest
import torch
from torch import nn

import smhook
import smhook_torch
from smhook.rules import Rule


def train(out_dir, steps=14, after_update=lambda model, step: None, **arguments):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with smhook_torch.Hook(out_dir, **arguments) as hook:
        hook.register_module(model)
        for step in range(steps):
            optimizer.zero_grad()
            model(torch.randn(32, 4)).square().mean().backward()
            optimizer.step()
            after_update(model, step)
    return model[0].weight, smhook.create_trial(out_dir)


def test_the_weights_and_gradients_that_are_left_are_measured(out_dir):
    weight, trial = train(out_dir)
    for name, truth in (("", weight.detach()), ("gradient/", weight.grad)):
        tensor = trial.tensor(f"{name}Sequential_0.weight")
        assert tensor.steps() == [*range(10), 13]
        assert tensor.reduction_value(13, "l2") == pytest.approx(float(truth.norm()))
    assert trial.tensor("probe/last_look").steps() == [13]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_cleared_gradients_are_not_taken_for_the_steps(out_dir, set_to_none):
    _, trial = train(out_dir, after_update=lambda model, _: model.zero_grad(set_to_none))
    assert trial.tensor("Sequential_0.weight").steps()[-1] == 13
    assert trial.tensor("gradient/Sequential_0.weight").steps()[-1] == 9


def test_a_nan_that_no_step_followed_is_found_in_the_job_and_afterwards(out_dir):
    def spoil(model, step):
        if step == 13:
            model[2].weight.data[0, 0] = torch.nan

    live = []
    _, trial = train(out_dir, after_update=spoil, on_finding=live.append)
    for found in (live, smhook.check(trial).findings):
        assert [(x.rule, x.layer, x.step) for x in found] == [("exploding_tensor", "2", 13)]


def test_a_users_rule_sees_the_last_step_once(out_dir):
    seen = []

    class Listing(Rule):
        def observe(self, step):
            seen.append(step.mode_step)

    train(out_dir, rules=[Listing])
    assert seen == list(range(14))


def test_a_run_that_ends_sooner_does_not_differ(tmp_path):
    train(tmp_path / "short")
    every_step = smhook.SaveConfig(save_interval=1)
    train(tmp_path / "long", 16, include_collections=["weights"], save_config=every_step)
    assert smhook.diff(tmp_path / "short", tmp_path / "long").same


def test_training_without_train_is_named_within_three_steps(out_dir):
    def evaluate(model, step):
        for _ in range(12 * (step == 14)):
            with torch.no_grad():
                model.eval()(torch.randn(32, 4))

    _, trial = train(out_dir, 20, evaluate)
    assert [(x.rule, x.step) for x in smhook.check(trial).findings] == [("wrong_mode", 16)]
