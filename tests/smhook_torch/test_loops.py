"""Loops that never call their model, or that update it in turns, with a hook and without."""

import gc
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from smhook import create_trial, modes
from smhook_torch.steps import gradient_norms
from tests.smhook_torch.helpers import Net, batches, modes_of, norm, recording, series, sgd

STEPS = 4
both_ways = pytest.mark.parametrize("has_hook", [True, False])


class Bare(nn.Module):
    """Has no layer that could be seen to run."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        return x @ self.weight


def stack():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))


def through(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def through_forward(layers, x):
    return through([layer.forward for layer in layers], x)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def stored_at(trial, number, kind):
    """The l2 norm over all tensors of a kind."""
    tensors = (trial.tensor(name) for name in trial.tensor_names(step=number, mode=modes.TRAIN))
    chosen = [x for x in tensors if x.info.kind in kind]
    return norm([torch.tensor([x.reduction_value(number, "l2", modes.TRAIN) for x in chosen])])


@both_ways
@pytest.mark.parametrize(
    ("make", "call"),
    [
        (Net, lambda model, x: model.forward(x)),
        (Bare, lambda model, x: model.forward(x)),
        (stack, through),
        (stack, through_forward),
        (lambda: list(stack()), through),
        (lambda: list(stack()), through_forward),
    ],
)
def test_a_model_that_is_never_called_keeps_every_step_and_layer(out_dir, has_hook, make, call):
    model, losses, weights, gradients = make(), [], [], []
    models = model if isinstance(model, list) else [model]
    parameters = [each for module in models for each in module.parameters()]
    with recording(out_dir, has_hook, *models):
        optimizer = torch.optim.SGD(parameters, 0.1)
        for x, y in batches(STEPS):
            weights.append(norm(each.detach() for each in parameters))
            losses.append(step(optimizer, F.cross_entropy(call(model, x), y)))
            gradients.append(norm(each.grad for each in parameters))
    trial = create_trial(out_dir)
    assert series(trial, "loss") == losses
    assert series(trial, "gradient_norm") == pytest.approx(gradients)
    for number in range(STEPS):
        assert stored_at(trial, number, ("weight", "bias")) == pytest.approx(weights[number])
        assert stored_at(trial, number, ("gradient",)) == pytest.approx(gradients[number])
        assert stored_at(trial, number, ("update",)) == pytest.approx(0.1 * gradients[number], 1e-4)


@both_ways
def test_layers_that_are_trained_one_after_another(out_dir, has_hook):
    model, losses = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), []
    with recording(out_dir, has_hook, model):
        for depth, layer in enumerate(model):
            optimizer = sgd(layer)
            for x, _ in batches(26):
                with torch.no_grad():
                    x = through(model[:depth], x)
                losses.append(step(optimizer, F.mse_loss(layer(x), x)))
    trial = create_trial(out_dir)
    assert modes_of(trial) == "T" * len(losses)
    assert series(trial, "loss") == losses
    seen = trial.tensor("2_output_0").steps()
    assert [*seen, len(losses) - 1] == trial.tensor("gradient/ModuleList_2.bias").steps()


@both_ways
@pytest.mark.parametrize("rest", ["frozen", "no_grad", "detached"])
@pytest.mark.parametrize("order", ["GC", "CG", "CCG", "GCC"])
def test_a_gans_round_is_one_step(out_dir, has_hook, rest, order):
    maker, critic, rounds = nn.Sequential(nn.Linear(2, 4)), nn.Sequential(nn.Linear(4, 1)), []

    def turn(net):
        for each in (maker, critic) if rest == "frozen" else ():
            each.requires_grad_(each is net)
        with torch.set_grad_enabled(net is maker or rest != "no_grad"):
            fake = maker(torch.randn(5, 2))
        score = -critic(fake) if net is maker else critic(fake.detach()) - critic(torch.rand(5, 4))
        return step(optimizers[net], score.mean())

    with recording(out_dir, has_hook, maker, critic):
        optimizers = {maker: sgd(maker), critic: sgd(critic)}
        rounds = [[turn(maker if x == "G" else critic) for x in order] for _ in range(STEPS)]
    # A second update by one optimizer begins a step.
    cut = {"CCG": 1, "GCC": 2}.get(order, 2)
    expected = [sum(part) for each in rounds for part in (each[:cut], each[cut:]) if part]
    assert series(create_trial(out_dir), "loss") == pytest.approx(expected, abs=1e-6)


@both_ways
@pytest.mark.parametrize("is_shared", [True, False])
def test_optimizers_that_step_inside_backward(out_dir, has_hook, is_shared):
    model, seen, losses, norms = stack(), {}, [], []

    def update(parameter):
        seen[parameter] = parameter.grad
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    with recording(out_dir, has_hook, model):
        shared = sgd(model) if is_shared else None
        optimizers = {x: shared or torch.optim.SGD([x], 0.1) for x in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(update)
        for x, y in batches(STEPS):
            (loss := F.cross_entropy(model(x), y)).backward()
            losses.append(loss.item())
            norms.append(norm(seen.values()))
    trial = create_trial(out_dir)
    assert series(trial, "loss") == losses
    assert series(trial, "gradient_norm") == pytest.approx(norms)
    assert stored_at(trial, STEPS - 1, ("gradient",)) == pytest.approx(norms[-1])
    assert stored_at(trial, STEPS - 1, ("update",)) == pytest.approx(0.1 * norms[-1], 1e-4)


def test_optimizers_inside_backward_sort_their_gradients_once(out_dir, monkeypatch):
    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model, counts = stack(), []
    optimizers = {x: torch.optim.SGD([x], 0.1) for x in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    monkeypatch.setattr(gradient_norms, "Norms", sorter := Mock(wraps=gradient_norms.Norms))
    with recording(out_dir, True, model):
        for x, y in batches(8):
            F.cross_entropy(model(x), y).backward()
            counts.append(sorter.call_count)
    assert 0 < counts[1] == counts[-1]


def test_a_loop_with_no_optimizer_is_not_searched_for_one_again(out_dir, monkeypatch):
    model, counts = stack(), []
    monkeypatch.setattr(gc, "get_objects", search := Mock(wraps=gc.get_objects))
    with recording(out_dir, True, model):
        for x, y in batches(12):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for each in model.parameters():
                each.data -= 0.1 * each.grad
            counts.append(search.call_count)
    assert len(series(create_trial(out_dir), "loss")) == 12
    assert 0 < counts[4] == search.call_count


@both_ways
def test_lazy_layers_that_run_late_or_never(out_dir, has_hook):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.LazyLinear(3), nn.LazyBatchNorm1d()
            self.late, self.never = nn.LazyLinear(3), nn.LazyBatchNorm1d()

        def forward(self, x, is_late):
            x = self.norm(self.first(x))
            return self.late(x) if is_late else x

    with recording(out_dir, has_hook, model := Lazy(), include_collections=["health", "buffers"]):
        optimizer = sgd(model)
        for number, (x, y) in enumerate(batches(STEPS)):
            step(optimizer, F.cross_entropy(model(x, number >= 2), y))
    trial = create_trial(out_dir)
    for prefix in ("", "gradient/", "update/"):
        assert trial.tensor(f"{prefix}Lazy_first.weight").steps() == [0, 1, 2, 3]
        assert trial.tensor(f"{prefix}Lazy_late.weight").steps() == [2, 3]
    assert trial.tensor("Lazy_norm.running_mean").steps() == [0, 1, 2, 3]
