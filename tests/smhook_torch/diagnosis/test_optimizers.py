"""What the optimizer loses, what changes behind its back, and healthy loops that look alike."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad, clip_grad_norm_
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader

import smhook
from tests.rules.helpers import skipped
from tests.smhook_torch.diagnosis.trainings import Net, alarms, batch, hooked


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


def backward(model, number, scale=lambda loss: loss):
    x, y = batch(number)
    dtype = next(model.parameters()).dtype
    scale(F.cross_entropy(model(x.to(dtype)).float(), y)).backward()


def learn(model, optimizer, steps, then=lambda step: None):
    for step in steps if isinstance(steps, range) else range(steps):
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
        then(step)


def the_finding(out_dir):
    (finding,) = [x for x in smhook.check(out_dir).findings if x.severity != "info"]
    return finding


def names_line_with(finding, function, text):
    lines, first = inspect.getsourcelines(function)
    number = first + next(place for place, line in enumerate(lines) if text in line)
    return f"at test_optimizers.py:{number}" in finding.message


# Gradients that are cleared


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize(("clears_before", "lost"), [(range(4), 3), ((0, 1), 1)])
def test_clearing_between_micro_batches(anywhere, out_dir, to_none, clears_before, lost):
    model = mlp()
    optimizer = Adam(model.parameters(), 0.01)

    def step(number):
        for part in range(4):
            if part in clears_before:
                optimizer.zero_grad(to_none)
            backward(model, 4 * number + part)
            clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()

    with hooked(out_dir, model):
        for number in range(8):
            step(number)
    finding = the_finding(out_dir)
    assert (finding.rule, finding.step) == ("discarded_gradients", 0)
    assert f"{lost} of the 4" in finding.message and names_line_with(finding, step, "zero_grad")
    assert "grad" not in vars(torch.Tensor)


def test_clearing_just_before_the_update(out_dir):
    model = mlp()
    optimizer = Adam(model.parameters())
    with hooked(out_dir, model):
        for number in range(12):
            backward(model, number)
            optimizer.zero_grad()
            optimizer.step()
    finding = the_finding(out_dir)
    assert finding.rule == "discarded_gradients" and "gets nothing" in finding.message


def sharpness_aware(model, number):
    backward(model, number)
    shifts = [0.01 * each.grad for each in model.parameters()]
    model.zero_grad()
    for sign in (1, -1):
        with torch.no_grad():
            for each, shift in zip(model.parameters(), shifts, strict=True):
                each.add_(shift, alpha=sign)
        if sign == 1:
            backward(model, number)


def projected_if_opposed(model, number):
    """As A-GEM: on most steps the optimizer gets the last pass's gradients as they are."""
    backward(model, 1000 + number)
    remembered = model[2].bias.grad.clone()
    model.zero_grad(set_to_none=False)
    backward(model, number)
    if (overlap := model[2].bias.grad @ remembered) < 0:
        model[2].bias.grad -= overlap / (remembered @ remembered) * remembered


def adversarial(model, number):
    x, y = batch(number)
    F.cross_entropy(model(x.requires_grad_()), y).backward()
    attacked = (x + 0.01 * x.grad.sign()).detach()
    model.zero_grad()
    F.cross_entropy(model(attacked), y).backward()


def with_curvature_from_hooks(model, number):
    if not number:
        model[2].register_full_backward_hook(lambda *_: None)
    backward(model, 1000 + number)
    model.zero_grad()
    backward(model, number)


@pytest.mark.parametrize(
    "passes", [sharpness_aware, projected_if_opposed, adversarial, with_curvature_from_hooks]
)
def test_gradients_that_are_used_before_they_are_cleared(tmp_path, passes):
    def train(out_dir):
        torch.manual_seed(0)
        model = mlp()
        optimizer = Adam(model.parameters(), 0.01)
        with hooked(out_dir, *[model] * (out_dir.name == "hooked")):
            for number in range(12):
                optimizer.zero_grad()
                passes(model, number)
                optimizer.step()
        return model[0].weight

    assert torch.equal(train(tmp_path / "hooked"), train(tmp_path / "plain"))
    result = smhook.check(tmp_path / "hooked")
    assert result.ok and "reads gradients" in skipped(result)["discarded_gradients"]


@pytest.mark.parametrize("to_none", [True, False])
def test_a_gan_clears_what_one_half_left_in_the_other(out_dir, to_none):
    maker, critic = nn.Linear(8, 8), nn.Linear(8, 1)
    of_maker, of_critic = (Adam(each.parameters()) for each in (maker, critic))
    with hooked(out_dir, maker, critic):
        for number in range(12):
            of_maker.zero_grad(to_none)
            F.softplus(-critic(fake := maker(torch.randn(32, 8)))).mean().backward()
            of_critic.zero_grad(to_none)
            F.softplus(critic(fake.detach())).mean().backward()
            F.softplus(-critic(batch(number)[0])).mean().backward()
            of_maker.step()
            of_critic.step()
    result = smhook.check(out_dir)
    assert result.ok and "discarded_gradients" in result.passed


# Clipping


def by_hand(parameters, scaler):
    gradients = [each.grad for each in parameters]
    factor = min(1.0, 2.0 / float(torch.cat([each.flatten() for each in gradients]).norm()))
    for each in gradients:
        each.mul_(factor)


CLIPS = {
    "by norm": lambda parameters, scaler: clip_grad_norm_(parameters, 0.1),
    "by value": lambda parameters, scaler: nn.utils.clip_grad_value_(parameters, 0.05),
    "by hand": by_hand,
    "to a scaled limit": lambda x, scaler: clip_grad_norm_(x, 0.1 * scaler.get_scale()),
}


@pytest.mark.parametrize("unscales", [True, False])
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_under_a_loss_scale(out_dir, clip, unscales):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = Adam(model.parameters(), 0.01, fused=clip == "by value")
    with hooked(out_dir, model):
        for number in range(6):
            optimizer.zero_grad()
            backward(model, number, scaler.scale)
            if unscales:
                scaler.unscale_(optimizer)
            CLIPS[clip](model.parameters(), scaler)
            scaler.step(optimizer)
            scaler.update()
    is_wrong = not unscales and clip != "to a scaled limit"
    assert alarms(out_dir) == [("scaled_clipping", None)] * is_wrong
    assert is_wrong or "scaled_clipping" in smhook.check(out_dir).passed


@pytest.mark.filterwarnings("ignore:`parameters` is an empty generator")
@pytest.mark.parametrize("moment", ["early", "right", "spent", "late", "late, for the norm"])
def test_clipping_at_the_wrong_moment(out_dir, moment):
    model, plain = mlp(), vars(clip_grad).copy()
    optimizer, spent = Adam(model.parameters(), 0.01), (each for each in ())

    def clip_if(now, parameters=None, limit=1.0):
        if moment == now:
            clip_grad_norm_(parameters or model.parameters(), limit)

    with hooked(out_dir, model):
        for number in range(6):
            loss = F.cross_entropy(model(batch(number)[0]), batch(number)[1])
            clip_if("early")
            optimizer.zero_grad()
            loss.backward()
            clip_if("right")
            clip_if("spent", spent)
            optimizer.step()
            clip_if("late")
            clip_if("late, for the norm", limit=float("inf"))
    assert vars(clip_grad) == plain
    if moment in ("right", "late, for the norm"):
        assert alarms(out_dir) == []
    else:
        finding = the_finding(out_dir)
        assert finding.rule == "unused_clipping" and names_line_with(finding, clip_if, "norm_(")


# The optimizer's state


def test_a_new_optimizer_for_each_epoch(out_dir):
    model = mlp()

    def epoch(number):
        optimizer = Adam(model.parameters(), 0.01)
        learn(model, optimizer, range(13 * number, 13 * number + 13))

    with hooked(out_dir, model):
        for number in range(3):
            epoch(number)
    finding = the_finding(out_dir)
    assert (finding.rule, finding.step) == ("optimizer_state_lost", 13)
    assert "every 13 steps" in finding.message and names_line_with(finding, epoch, "Adam")


@pytest.mark.parametrize("practice", ["stateless", "phases", "thawing", "tasks", "federated"])
def test_new_optimizers_that_are_meant(out_dir, practice):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), mlp())
    loader = DataLoader(range(6 if practice == "tasks" else 24), 2)
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    with hooked(out_dir, model):
        for phase in range(4):
            shared = copy.deepcopy(model.state_dict())
            for place, layer in enumerate(reversed(layers)):
                layer.requires_grad_(practice != "thawing" or place <= phase)
            rate = 0.01 / 3**phase if practice == "phases" else 0.01
            optimizer = (SGD if practice == "stateless" else Adam)(model.parameters(), rate)
            learn(model, optimizer, range(12 * phase, 12 * phase + 12))
            if practice == "federated":
                model.load_state_dict(
                    {k: (x + shared[k]) / 2 for k, x in model.state_dict().items()}
                )
    assert len(loader) and alarms(out_dir) == []


def test_the_optimizers_of_like_models_are_not_each_others_successors(out_dir):
    models = [mlp() for _ in range(3)]
    optimizers = [Adam(each.parameters(), 0.01) for each in models]
    with hooked(out_dir, *models):
        for step in range(20):
            for model, optimizer in zip(models, optimizers, strict=True):
                learn(model, optimizer, range(step, step + 1))
    assert alarms(out_dir) == []


@pytest.mark.parametrize("is_same_hook", [True, False])
@pytest.mark.parametrize("second", ["restored", "blank", "another rate"])
def test_a_resume(out_dir, second, is_same_hook):
    model = mlp()
    hook, optimizer = hooked(out_dir, model), Adam(model.parameters(), 0.01)
    learn(model, optimizer, 33)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    if not is_same_hook:
        hook.close()
        hook = hooked(out_dir, model := mlp())
    model.load_state_dict(weights)
    optimizer = Adam(model.parameters(), 0.002 if second == "another rate" else 0.01)
    if second == "restored":
        optimizer.load_state_dict(state)
    with hook:
        learn(model, optimizer, range(33, 38))
    found = [(x.rule, x.severity, x.step) for x in smhook.check(out_dir).findings]
    assert found == [("optimizer_state_lost", "warning", 33)] * (second == "blank")


# Rounding, and schedules


class Compensating(AdamW):
    """Stands for Kahan summation and stochastic rounding."""


@pytest.mark.parametrize(
    ("dtype", "kind", "rate", "verdict"),
    [
        (torch.bfloat16, AdamW, 5e-4, "fires"),
        (torch.bfloat16, AdamW, 2e-2, "passes"),
        (torch.bfloat16, Compensating, 5e-4, "skips"),
        (torch.float32, AdamW, 5e-4, "skips"),
    ],
)
def test_weights_in_16_bits(out_dir, dtype, kind, rate, verdict):
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 4)).to(dtype)
    with hooked(out_dir, model):
        learn(model, kind(model.parameters(), rate), 12)
    result = smhook.check(out_dir)
    assert alarms(out_dir) == [("updates_rounded_away", "1")] * (verdict == "fires")
    assert ("updates_rounded_away" in result.passed) == (verdict == "passes")


SCHEDULES = {
    "overrun": (partial(lr_scheduler.CosineAnnealingLR, T_max=20), "schedule_overrun", 20),
    "spent": (lambda x: lr_scheduler.LinearLR(x, 1, 0, 60), "weight_update_ratio", None),
    "whole": (partial(lr_scheduler.CosineAnnealingLR, T_max=135), None, None),
    "restarts": (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=20), None, None),
    "cycles": (lambda x: lr_scheduler.CyclicLR(x, 1e-5, 0.02, 20), None, None),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_that_is_shorter_than_the_training(out_dir, name):
    model, (make, rule, step) = mlp(), SCHEDULES[name]
    schedule = make(optimizer := Adam(model.parameters(), 0.02))
    with hooked(out_dir, model):
        learn(model, optimizer, 140, lambda step: schedule.step())
    assert [each for each, _ in alarms(out_dir)] == [rule] * bool(rule)
    assert step is None or the_finding(out_dir).step == step


# Parameters that the optimizer lacks


class Holder(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.net, self.extra = way, mlp(), {"layers": [nn.Linear(8, 8)]}
        self.extra["layers"][0].requires_grad_(way != "frozen")
        self.gain = nn.Parameter(torch.ones(8, dtype=torch.float64)).float()

    def forward(self, x):
        if self.way == "cast":
            return self.net(x * self.gain)
        if self.way == "made in forward":
            return self.net(x + 0.01 * nn.Linear(8, 8)(x))
        if self.way == "first state":
            return self.net(x + nn.Parameter(torch.zeros(32, 8)))
        return self.net(self.extra["layers"][0](x))


@pytest.mark.parametrize(
    ("way", "named"),
    [
        ("listed", "Holder_extra['layers'][0].weight"),
        ("cast", "Holder_gain"),
        ("made in forward", "A weight of shape (8, 8) in Holder"),
        *((way, None) for way in ("frozen", "optimized", "first state")),
    ],
)
def test_parameters_that_are_not_registered(out_dir, way, named):
    model = Holder(way)
    extra = list(model.extra["layers"][0].parameters()) * (way == "optimized")
    with hooked(out_dir, model):
        learn(model, Adam([*model.parameters(), *extra], 0.01), 10)
    found = [(x.rule, x.tensor) for x in smhook.check(out_dir).findings]
    assert found == [("parameter_not_updated", named)] * bool(named)


@pytest.mark.parametrize("at", [0, 20])
def test_a_layer_that_is_replaced_after_the_optimizer_was_made(out_dir, at):
    model = mlp()
    optimizer = Adam(model.parameters(), 0.003)
    with hooked(out_dir, model):
        learn(model, optimizer, at)
        model[2] = copy.deepcopy(model[2])
        learn(model, optimizer, range(at, 4 * at + 10))
    finding = the_finding(out_dir)
    assert (finding.rule, finding.layer) == ("parameter_not_updated", "2")
    assert "2 tensors that the model no longer uses" in finding.message


# Frozen layers


@pytest.mark.parametrize(
    ("way", "layer"),
    [
        ("frozen", "0.1"),
        ("under no_grad", "0.1"),
        ("unregistered", "BatchNorm1d #1"),
        *((way, None) for way in ("resting", "only the norm", "an average")),
    ],
)
def test_running_statistics_of_a_backbone(anywhere, out_dir, way, layer):
    backbone, head = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), mlp()
    model = nn.Sequential(backbone, head)
    if way != "under no_grad":
        (backbone[1] if way == "only the norm" else backbone).requires_grad_(False)
    backbone.train(way != "resting")
    optimizer = Adam((model if way == "only the norm" else head).parameters(), 0.01)
    with hooked(out_dir, head if way == "unregistered" else model):
        for number in range(12):
            x, y = batch(number)
            with torch.set_grad_enabled(way != "under no_grad"):
                x = backbone(x)
            optimizer.zero_grad()
            F.cross_entropy(head(x), y).backward()
            optimizer.step()
            if way == "an average":
                backbone[0].weight.lerp_(head[0].weight.detach()[:8], 0.001)
    assert alarms(out_dir) == [("frozen_layer_drifts", layer)] * bool(layer)


@pytest.mark.parametrize("to_none", [True, False])
def test_weight_decay_moves_a_layer_that_was_frozen_late(out_dir, to_none):
    model = mlp()
    optimizer = AdamW(model.parameters(), 0.01)
    with hooked(out_dir, model):
        for number in range(60):
            model[0].requires_grad_(number < 3)
            optimizer.zero_grad(to_none)
            backward(model, number)
            optimizer.step()
    assert alarms(out_dir) == [("frozen_layer_drifts", "0")] * (not to_none)


# Weights that are overwritten


def reload_with(model, **others):
    model.load_state_dict(model.state_dict() | others)


def swap_for_validation(model, kept):
    own = copy.deepcopy(model.state_dict())
    model.load_state_dict(kept[0])
    model.load_state_dict(own)


def prune(model, kept):
    weight = model.head.weight.data
    weight[weight.abs() < weight.abs().quantile(0.2)] = 0


CHANGES = {
    "a wrong tensor": lambda x, kept: reload_with(x, **{"head.weight": torch.randn(4, 16) / 4}),
    "the first weights": lambda x, kept: x.load_state_dict(kept[0]),
    "initialised": lambda x, kept: x.head.reset_parameters(),
    "the best weights": lambda x, kept: x.load_state_dict(kept[55]),
    "an average": swap_for_validation,
    "pruned": prune,
    "clamped": lambda x, kept: x.head.weight.data.clamp_(-0.5, 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_are_replaced_between_steps(out_dir, change):
    model, plain = Net(), nn.Module.load_state_dict
    kept = {0: copy.deepcopy(model.state_dict())}

    def then(step):
        if step == 55:
            kept[55] = copy.deepcopy(model.state_dict())
        elif step == 62:
            CHANGES[change](model, kept)

    with hooked(out_dir, model):
        learn(model, Adam(model.parameters(), 0.02), 70, then)
    assert nn.Module.load_state_dict is plain
    is_fault = list(CHANGES).index(change) < 3
    assert [rule for rule, _ in alarms(out_dir)] == ["weights_changed_outside"] * is_fault


def test_a_head_that_should_have_been_tied(anywhere, out_dir):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))

    def resume(step):
        if step == 30:
            model.load_state_dict(model.state_dict() | {"3.weight": model[1].weight})

    with hooked(out_dir, model):
        learn(model, Adam(model.parameters(), 0.02), 34, resume)
    finding = the_finding(out_dir)
    assert (finding.rule, finding.layer, finding.step) == ("weights_changed_outside", "3", 31)
    assert "copy of Sequential_1.weight" in finding.message
    assert names_line_with(finding, resume, "load_state_dict")
