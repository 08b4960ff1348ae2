"""The loss of evaluation, which no backward pass shows."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy

from smhook import create_trial, modes
from tests.smhook_torch.helpers import Net, batches, hook_on, recording, seeded, series, sgd


def hot(y):
    return F.one_hot(y, 3).float()


def trained(out_dir, training, evaluation=None, *, make=Net, has_hook=True, micro_batches=1):
    """Each takes the model and a batch. Gives the stored losses, and what `evaluation` gave."""
    model, expected = seeded(make), []
    with recording(out_dir, has_hook, model):
        optimizer = sgd(model)
        for _ in range(2):
            model.train()
            for number, (x, y) in enumerate(batches(2 * micro_batches), 1):
                (training(model, x, y) / micro_batches).backward()
                if number % micro_batches == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                for x, y in [*batches(1, 10), *batches(1, 3)]:
                    expected.append(float((evaluation or training)(model.eval(), x, y)))
    trial = create_trial(out_dir)
    assert trial.steps(modes.EVAL) == [0, 1, 2, 3]
    has_loss = trial.tensor("loss").steps(modes.EVAL)
    return series(trial, "loss", modes.EVAL) if has_loss else [], pytest.approx(expected, 1e-5)


def of_logits(loss):
    return loss and (lambda model, x, y: loss(model(x), y))


def with_metrics(out, y):
    F.l1_loss(out, hot(y))
    loss = F.mse_loss(out, hot(y))
    nn.CrossEntropyLoss()(out, y)
    return loss


ALIKE = {
    "imported by name": cross_entropy,
    "nll": lambda out, y: F.nll_loss(out.log_softmax(1), y),
    "written in Python": lambda out, y: F.gaussian_nll_loss(out, hot(y), out.exp()),
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(1), hot(y), reduction="batchmean"),
    "module": nn.CrossEntropyLoss(),
    "unreduced": lambda out, y: F.mse_loss(out, hot(y), reduction="none").sum(1).mean(),
    "sum over its count": lambda out, y: cross_entropy(out, y, reduction="sum") / len(y),
    "weighted": lambda out, y: 0.5 * cross_entropy(out, y) + 3 * F.l1_loss(out, hot(y)),
    "two heads": lambda out, y: cross_entropy(out, y) + cross_entropy(-out, y) * 0.3,
    "among metrics": with_metrics,
}


@pytest.mark.parametrize("name", ALIKE)
@pytest.mark.parametrize(("has_hook", "micro_batches"), [(True, 1), (False, 3)])
def test_it_is_made_as_in_training(out_dir, name, has_hook, micro_batches):
    loss = of_logits(ALIKE[name])
    stored, expected = trained(out_dir, loss, has_hook=has_hook, micro_batches=micro_batches)
    assert stored == expected


def distilled(out, y):
    soft = F.kl_div(out.log_softmax(1), hot(y), reduction="batchmean")
    return 0.3 * cross_entropy(out, y) + 0.7 * soft


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (cross_entropy, lambda out, y: F.nll_loss(out.log_softmax(1), y, reduction="sum") / len(y)),
        (
            nn.CrossEntropyLoss(ignore_index=0),
            lambda out, y: cross_entropy(out, y, ignore_index=0, reduction="sum") / (y > 0).sum(),
        ),
        (
            lambda out, y: F.mse_loss(out, hot(y), reduction="sum"),
            lambda out, y: F.mse_loss(out, hot(y), reduction="sum") * 6 / len(y),
        ),
        (distilled, cross_entropy),
        (lambda out, y: -(out.log_softmax(1) * hot(y)).sum(1).mean(), cross_entropy),
    ],
    ids=["sum for a mean", "with padding", "sum of a larger batch", "distilled", "by hand"],
)
def test_it_is_on_the_scale_of_training(out_dir, training, evaluation):
    stored, expected = trained(out_dir, of_logits(training), of_logits(evaluation))
    assert stored == expected


def test_a_penalty_on_the_weights_is_no_part_of_it(out_dir):
    def error(model, x, y):
        return F.mse_loss(model(x), hot(y))

    def penalized(model, x, y):
        return error(model, x, y) + 0.01 * sum(each.square().sum() for each in model.parameters())

    stored, expected = trained(out_dir, penalized, error)
    assert stored == expected


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (lambda out, y: F.mse_loss(out, hot(y)), lambda out, y: F.l1_loss(out, hot(y))),
        (lambda out, y: F.mse_loss(out, hot(y)), nn.CrossEntropyLoss()),
        (lambda out, y: (out - hot(y)).square().mean(), lambda out, y: F.l1_loss(out, hot(y))),
        (lambda out, y: F.mse_loss(out, hot(y)) + out.exp().mean(), None),
        (lambda out, y: (cross_entropy(out, y, reduction="none") * y).mean(), None),
    ],
    ids=["a metric", "a module as metric", "by hand", "partly by hand", "weighted by row"],
)
def test_what_is_not_the_loss_is_not_taken_for_it(out_dir, training, evaluation):
    assert trained(out_dir, of_logits(training), of_logits(evaluation))[0] == []


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda loss, out: (out, out.std(), loss), lambda result: result[2]),
        (lambda loss, out: loss, lambda result: result),
        (lambda loss, out: {"a": loss, "b": out.var()}, lambda result: sum(result.values())),
    ],
    ids=["tuple", "alone", "dict"],
)
def test_a_model_may_return_it_in_any_form(out_dir, pack, unpack):
    class WithLoss(Net):
        def forward(self, x, y):
            out = super().forward(x)
            return pack((out - hot(y)).square().mean(), out)

    stored, expected = trained(out_dir, lambda model, x, y: unpack(model(x, y)), make=WithLoss)
    assert stored == expected


def test_a_scripts_own_loss_module_is_found(out_dir):
    class Cubic(nn.Module):
        def forward(self, out, y):
            return (out - hot(y)).abs().pow(3).mean()

    stored, expected = trained(out_dir, of_logits(Cubic()), has_hook=False)
    assert stored == expected


@pytest.mark.parametrize("has_hook", [True, False])
@pytest.mark.parametrize("criterion", [cross_entropy, nn.CrossEntropyLoss()])
@pytest.mark.parametrize("validates", ["with a loss", "without", "never"])
def test_a_copys_losses_are_not_filed_in_the_last_step(out_dir, has_hook, criterion, validates):
    model, expected = seeded(), []
    with recording(out_dir, has_hook, model):
        optimizer = sgd(model)
        for x, y in batches(2):
            criterion(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            for x, y in batches(0 if validates == "never" else 2):
                out = model(x)
                expected += [float(criterion(out, y))] if validates == "with a loss" else []
            for x, y in batches(3):
                criterion(copy.deepcopy(model)(-x), y)
    trial = create_trial(out_dir)
    assert series(trial, "loss")[2:] == expected
    assert not trial.has_tensor("CrossEntropyLoss_output_1")


def test_the_functions_stay_what_they_were(out_dir):
    x, y = batches(1)[0]
    before = inspect.signature(cross_entropy), inspect.getsource(cross_entropy)
    with hook_on(out_dir, Net()):
        assert (inspect.signature(cross_entropy), inspect.getsource(cross_entropy)) == before
        assert pickle.loads(pickle.dumps(cross_entropy)) is F.cross_entropy
        assert torch.jit.script(nn.MultiMarginLoss())(x, y) == F.multi_margin_loss(x, y)
        assert cross_entropy in [x.target for x in torch.fx.symbolic_trace(_Loss()).graph.nodes]
        with pytest.warns(UserWarning, match="target size") as warned:
            F.mse_loss(x, x[0])
        assert warned[0].filename == __file__


class _Loss(nn.Module):
    def forward(self, x, y):
        return cross_entropy(x, y)


def test_training_may_be_compiled_whole_and_evaluation_eager(out_dir):
    torch.compiler.reset()
    loss = of_logits(cross_entropy)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    stored, expected = trained(out_dir, compiled, loss)
    assert stored == expected


def test_a_teacher_does_not_get_its_students_loss(out_dir):
    def distilled(teacher, x, y):
        teacher(x)
        with torch.enable_grad():
            return cross_entropy(Net()(x), y).detach()

    assert trained(out_dir, of_logits(cross_entropy), distilled)[0] == []


def test_a_gradient_caches_loss_is_stored(out_dir):
    model, expected = seeded(Net), []
    with hook_on(out_dir, model):
        optimizer = sgd(model)
        for x, y in batches(3):
            with torch.no_grad():
                cached = model(x).requires_grad_()
            (loss := cross_entropy(cached, y)).backward()
            expected.append(loss.item() / 2)

            def second_pass(factor, x=x, cached=cached):
                with torch.enable_grad():
                    model(x).backward(factor * cached.grad)

            (loss := loss.detach().requires_grad_()).register_hook(second_pass)
            (loss / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert series(create_trial(out_dir), "loss", modes.TRAIN) == pytest.approx(expected)
