"""What a step is, in loops of every shape."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from smhook import create_trial, modes
from tests.helpers import notices
from tests.smhook_torch.helpers import (
    Net,
    assert_stored,
    batches,
    gradients,
    hook_on,
    modes_of,
    norm,
    seeded,
    series,
    sgd,
    train,
    weights,
)

EVERYTHING = {"include_collections": ["all", "health"]}


def evaluate(model, count, criterion=F.cross_entropy):
    with torch.no_grad():
        return [float(criterion(model(x), y)) for x, y in batches(count)]


def test_micro_batches_are_one_step(out_dir):
    model, truth = seeded(), []
    optimizer, data = sgd(model), iter(batches(10))
    with hook_on(out_dir, model, every=2, **EVERYTHING):
        for _ in range(5):
            optimizer.zero_grad()
            total = 0
            for x, y in (next(data), next(data)):
                loss = F.cross_entropy(model(x), y) / 2
                loss.backward()
                total += loss.item()
            truth.append((total, gradients(model)))
            optimizer.step()
    trial = create_trial(out_dir)
    assert trial.tensor("fc1_input_1").steps() == [0, 2, 4]
    assert series(trial, "loss") == pytest.approx([total for total, _ in truth])
    assert series(trial, "gradient_norm") == pytest.approx([norm(g.values()) for _, g in truth])
    for step in (0, 2, 4):
        expected, stored = truth[step][1]["fc1.weight"], trial.tensor("gradient/Net_fc1.weight")
        assert_stored(trial, "gradient/Net_fc1.weight", step, expected)
        assert stored.reduction_value(step, "l2") == pytest.approx(norm([expected]))


def test_gradients_are_clipped_and_their_norm_is_not(out_dir):
    model, norms = seeded(), []
    optimizer = sgd(model)
    with hook_on(out_dir, model, include_collections=["gradients", "health"]):
        for x, y in batches(2):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.01)))
            optimizer.step()
    trial = create_trial(out_dir)
    assert series(trial, "gradient_norm") == pytest.approx(norms)
    assert_stored(trial, "gradient/Net_fc1.weight", 1, model.fc1.weight.grad)


@pytest.mark.parametrize("registers_loss", [True, False])
@pytest.mark.parametrize("calls_eval", [True, False])
def test_modes_are_inferred(out_dir, calls_eval, registers_loss):
    model, criterion = seeded(), nn.CrossEntropyLoss()
    optimizer = sgd(model)
    with hook_on(out_dir, model) as hook:
        if registers_loss:
            hook.register_loss(criterion)
        losses = []
        for _ in range(2):
            losses += evaluate(model.train(not calls_eval), 2, criterion)
            train(model.train(), 3, optimizer)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "EETTTEETTT"
    assert trial.steps(modes.TRAIN) == list(range(6))
    assert series(trial, "loss", modes.EVAL) == losses
    assert vars(criterion).keys() == vars(nn.CrossEntropyLoss()).keys()


def test_an_evaluation_loss_that_cannot_be_known_is_not_guessed(out_dir):
    model, first, second = seeded(), nn.L1Loss(), nn.MultiMarginLoss()
    with hook_on(out_dir, model):
        train(model, 1)
        evaluate(model.eval(), 2, lambda logits, y: logits.max())
        evaluate(model, 2, lambda logits, y: first(logits[:, 0], y) + 0.1 * second(logits, y))
    assert create_trial(out_dir).tensor("loss").steps() == [0]
    assert sum("record_loss" in text for text in notices(create_trial(out_dir))) == 1


def test_evaluation_without_no_grad(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model):
        for _ in range(2):
            model.eval()
            for x, _ in batches(2):
                model(x)
            train(model.train(), 2, optimizer)
    assert modes_of(create_trial(out_dir)) == "EETTEETT"


def test_a_step_that_is_updated_in_eval_mode_is_training(out_dir):
    model = seeded().eval()
    with hook_on(out_dir, model, every=2, save_all=True):
        truth = train(model, 5)
    trial = create_trial(out_dir)
    assert trial.steps() == trial.steps(modes.TRAIN) == [0, 2, 4]
    assert_stored(trial, "Net_fc1.weight", 2, truth[2]["weights"]["fc1.weight"])


def test_saliency_maps_are_not_training(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model):
        train(model, 2, optimizer)
        model.eval()(batches(1)[0][0].requires_grad_()).sum().backward()
        truth = train(model.train(), 2, optimizer)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "TTETT"
    assert series(trial, "loss", modes.TRAIN)[2:] == [step["loss"] for step in truth]


def test_set_mode_beats_inference(out_dir):
    model = seeded()
    with hook_on(out_dir, model, save_all=True) as hook:
        hook.set_mode(modes.TRAIN)
        train(model, 2)
        hook.set_mode(modes.EVAL)
        for x, _ in batches(2):
            model(x)
        hook.set_mode(modes.PREDICT)
        evaluate(model, 2)
        hook.set_mode(modes.TRAIN)
        train(model, 1)
    assert modes_of(create_trial(out_dir)) == "TTEEPPT"


def test_a_no_grad_forward_inside_a_step_starts_none(out_dir):
    model = seeded()

    def call(x):
        output = model(x)
        evaluate(model, 2)
        return output

    with hook_on(out_dir, model):
        train(model, 3, call=call)
    assert modes_of(create_trial(out_dir)) == "TTT"


@pytest.mark.parametrize("frozen", [True, False])
def test_a_teacher_that_runs_first_is_part_of_the_step(out_dir, frozen):
    student, teacher = seeded(), Net().eval().requires_grad_(not frozen)
    optimizer = sgd(student)

    def call(x):
        with torch.no_grad():
            target = teacher(x)
        return student(x) - target

    with hook_on(out_dir, student, teacher, save_all=True):
        train(student, 3, optimizer, call)
        evaluate(student.eval(), 2)
        train(student.train(), 2, optimizer, call)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "TTTEETT"
    assert trial.tensor("Net_2_output_0").steps(modes.TRAIN) == list(range(5))


def test_late_values_and_flush_belong_to_the_updated_step(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model) as hook:
        for step in range(3):
            truth = train(model, 1, optimizer)
            hook.save_scalar("after", step)
            assert hook.flush()
            assert series(create_trial(out_dir), "loss")[step:] == [truth[0]["loss"]]
            assert hook.state_dict()["steps"]["TRAIN"] == step + 1
    assert create_trial(out_dir).tensor("scalar/after").values() == {0: 0, 1: 1, 2: 2}


class Gan:
    def __init__(self):
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(2, 4))
        self.critic = nn.Sequential(nn.Linear(4, 1))
        self.optimizers = {
            self.generator: sgd(self.generator),
            self.critic: torch.optim.SGD(self.critic.parameters(), lr=0.2),
        }
        self.steps = []

    def critic_turn(self, has_grad=True):
        with torch.set_grad_enabled(has_grad):
            fake = self.generator(torch.randn(5, 2)).detach()
        self.update(self.critic, (self.critic(fake) - self.critic(torch.randn(5, 4))).mean())

    def generator_turn(self):
        self.update(self.generator, -self.critic(self.generator(torch.randn(5, 2))).mean())

    def update(self, model, loss):
        self.optimizers[model].zero_grad()
        loss.backward()
        self.steps[-1][model] = loss.item(), weights(model), gradients(model)
        self.optimizers[model].step()

    def check(self, trial):
        assert modes_of(trial) == "T" * len(self.steps)
        for index, step in enumerate(self.steps):
            for model, (_, before, grads) in step.items():
                name = "Sequential" if model is self.generator else "Sequential_2"
                assert_stored(trial, f"{name}_0.weight", index, before["0.weight"])
                assert_stored(trial, f"gradient/{name}_0.weight", index, grads["0.weight"])
        losses = [sum(loss for loss, _, _ in step.values()) for step in self.steps]
        assert series(trial, "loss") == pytest.approx(losses, abs=1e-6)
        norms = [norm(g for *_, grads in x.values() for g in grads.values()) for x in self.steps]
        assert series(trial, "gradient_norm") == pytest.approx(norms)


@pytest.mark.parametrize("critic_first", [True, False])
@pytest.mark.parametrize("has_grad", [True, False])
def test_a_gans_iteration_is_one_step(out_dir, critic_first, has_grad):
    gan = Gan()
    turns = [lambda: gan.critic_turn(has_grad), gan.generator_turn]
    with hook_on(out_dir, gan.generator, gan.critic, **EVERYTHING):
        for _ in range(4):
            gan.steps.append({})
            for turn in turns if critic_first else reversed(turns):
                turn()
    trial = create_trial(out_dir)
    gan.check(trial)
    rates = series(trial, "learning_rate")[0], series(trial, "learning_rate_2")[0]
    assert rates == ((0.2, 0.1) if critic_first else (0.1, 0.2))
    assert trial.tensor("Sequential_2_output_2").steps() == [0, 1, 2, 3]


def test_a_generator_that_is_updated_less_often(out_dir):
    gan = Gan()
    with hook_on(out_dir, gan.generator, gan.critic, **EVERYTHING):
        for step in range(8):
            gan.steps.append({})
            gan.critic_turn()
            if step % 3 == 2:
                gan.generator_turn()
    trial = create_trial(out_dir)
    gan.check(trial)
    assert trial.tensor("Sequential_2_0_input_1").steps() == list(range(8))
    assert trial.tensor("Sequential_2_0_input_2").steps() == [2, 5]
    assert notices(trial) == []


def test_two_optimizers_for_one_model_and_parameter_groups(out_dir):
    model = seeded()
    groups = [{"params": [model.fc1.weight]}, {"params": [model.fc1.bias], "lr": 0.3}]
    optimizers = [torch.optim.SGD(groups, lr=0.2), sgd(model.fc2)]
    with hook_on(out_dir, model):
        for x, y in batches(3):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    trial = create_trial(out_dir)
    rates = [series(trial, f"learning_rate{suffix}") for suffix in ("", "/1", "_2")]
    assert rates == [[0.2] * 3, [0.3] * 3, [0.1] * 3]
    assert series(trial, "gradient_norm")[2] == pytest.approx(norm(gradients(model).values()))


def test_a_new_optimizer_takes_over(out_dir):
    model = seeded()
    first, second = sgd(model), torch.optim.Adam(model.parameters(), lr=0.01)
    with hook_on(out_dir, model):
        truth = train(model, 2, first) + train(model, 2, second)
    trial = create_trial(out_dir)
    assert series(trial, "learning_rate") == [0.1, 0.1, 0.01, 0.01]
    assert series(trial, "loss") == [step["loss"] for step in truth]


class CallsSuper(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam, CallsSuper])
def test_a_closures_first_call_is_the_step(out_dir, kind):
    model, truth = seeded(), []
    sgd(model)  # from now on SGD.step runs hooks too
    optimizer = kind(model.parameters(), lr=0.1)
    with hook_on(out_dir, model, **EVERYTHING):
        for index, (x, y) in enumerate(batches(3)):
            truth.append(calls := [])

            def closure(x=x, y=y, calls=calls):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                calls.append((loss.item(), weights(model), gradients(model)))
                return loss

            optimizer.step(closure) if index else optimizer.step(closure=closure)
    trial = create_trial(out_dir)
    assert series(trial, "loss") == [calls[0][0] for calls in truth]
    assert_stored(trial, "Net_fc1.weight", 2, truth[2][0][1]["fc1.weight"])
    assert_stored(trial, "gradient/Net_fc1.weight", 2, truth[2][0][2]["fc1.weight"])
    update = model.fc1.weight - truth[2][0][1]["fc1.weight"]
    stored = trial.tensor("update/Net_fc1.weight").reduction_value(2, "l2")
    assert stored == pytest.approx(norm([update.detach()]))


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("zero_first", [True, False])
def test_a_loop_with_no_optimizer(out_dir, micro_batches, zero_first):
    model, truth = seeded(), []
    with hook_on(out_dir, model, **EVERYTHING):
        for x, y in batches(3):
            before, total = weights(model), 0
            for index in range(micro_batches):
                loss = F.cross_entropy(model(x + index), y)
                if zero_first and index == 0:
                    model.zero_grad()
                loss.backward()
                total += loss.item()
            truth.append((total, before, gradients(model)))
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad.data
                if not zero_first:
                    parameter.grad.data.zero_()
        evaluate(model.eval(), 1)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "TTTE"
    assert series(trial, "loss", modes.TRAIN) == pytest.approx([total for total, _, _ in truth])
    for step, (_, before, grads) in enumerate(truth):
        assert_stored(trial, "Net_fc1.weight", step, before["fc1.weight"])
        assert_stored(trial, "gradient/Net_fc1.weight", step, grads["fc1.weight"])
        update = trial.tensor("update/Net_fc1.weight").reduction_value(step, "l2")
        assert update == pytest.approx(0.1 * norm([grads["fc1.weight"]]), rel=1e-4)
        assert series(trial, "gradient_norm")[step] == pytest.approx(norm(grads.values()))


@pytest.mark.parametrize("zero_first", [True, False])
def test_a_loop_that_never_updates_still_has_steps(out_dir, zero_first):
    model, losses = seeded(), []
    with hook_on(out_dir, model):
        for x, y in batches(3):
            loss = F.cross_entropy(model(x), y)
            if zero_first:
                model.zero_grad()
            loss.backward()
            losses.append(loss.item())
            if not zero_first:
                model.zero_grad()
    assert series(create_trial(out_dir), "loss", modes.TRAIN) == losses


@pytest.mark.parametrize("records", [True, False])
def test_a_loop_with_autograd_grad_is_told_to_record_its_loss(out_dir, records):
    model, losses = seeded(), []
    with hook_on(out_dir, model) as hook:
        for x, y in batches(3):
            loss = F.cross_entropy(model(x), y)
            losses.append(loss.item())
            if records:
                hook.record_loss(loss)
            grads = torch.autograd.grad(loss, list(model.parameters()))
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), grads, alpha=-0.1)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "TTT"
    assert sum("record_loss" in text for text in notices(trial)) == (not records)
    assert not records or series(trial, "loss") == losses


def test_a_recorded_loss_replaces_the_detected_one(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model) as hook:
        for step, (x, y) in enumerate(batches(2)):
            F.cross_entropy(model(x), y).backward()
            hook.record_loss(torch.tensor([step, step + 2.0]))
            optimizer.step()
            hook.record_loss(10)
    assert series(create_trial(out_dir), "loss") == [11, 12]


def test_a_loss_that_the_model_returns_is_stored_in_evaluation(out_dir):
    class WithLoss(Net):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    model = seeded(WithLoss).eval()
    with hook_on(out_dir, model, include_collections=["labels"]), torch.no_grad():
        losses = [float(model(x, labels=y)["loss"]) for x, y in batches(2)]
    trial = create_trial(out_dir)
    assert series(trial, "loss", modes.EVAL) == losses
    assert trial.tensor_names(collection="labels") == ["WithLoss_input_1"]


def test_other_models_in_the_process_are_ignored(tmp_path):
    first, second, unhooked = seeded(), Net(), Net()
    optimizers = {model: sgd(model) for model in (first, second, unhooked)}
    truth = {model: [] for model in optimizers}
    with hook_on(tmp_path / "a", first), hook_on(tmp_path / "b", second):
        for x, y in batches(3):
            losses = {model: F.cross_entropy(model(x), y) for model in optimizers}
            for model, loss in losses.items():
                loss.backward()
                truth[model].append(loss.item())
                optimizers[model].step()
    assert series(create_trial(tmp_path / "a"), "loss") == truth[first]
    assert series(create_trial(tmp_path / "b"), "loss") == truth[second]


def test_a_model_that_is_called_in_parts(out_dir):
    model = seeded(lambda: nn.ModuleDict({"body": Net(), "head": nn.Linear(3, 3)}))

    def call(x):
        return model["head"](model["body"](x))

    with hook_on(out_dir, model, every=2, save_all=True):
        train(model, 3, call=call)
        model.eval()
        evaluate(call, 3)
    trial = create_trial(out_dir)
    for mode in (modes.TRAIN, modes.EVAL):
        assert trial.tensor("body.fc1_output_0").steps(mode) == [0, 2]
        assert trial.tensor("head_input_0").steps(mode) == [0, 2]


def test_a_step_block_overrides_detection(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model, **EVERYTHING) as hook:
        with hook.step():
            truth = train(model, 3, optimizer)
        with hook.step(modes.EVAL):
            evaluate(model, 2)
        train(model, 1, optimizer)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "TET"
    assert series(trial, "loss")[0] == pytest.approx(sum(step["loss"] for step in truth))
    assert_stored(trial, "Net_fc1.weight", 0, truth[0]["weights"]["fc1.weight"])
    assert trial.tensor("fc1_output_1").steps() == [0, 1]


def test_training_goes_on_after_the_loops_own_errors(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model):
        with pytest.raises(RuntimeError):
            model(torch.ones(2, 99))
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        truth = train(model, 2, optimizer)
    assert series(create_trial(out_dir), "loss") == [step["loss"] for step in truth]


def test_a_reason_to_stop_raises_before_the_next_update(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model) as hook:
        train(model, 2, optimizer)
        hook.recorder.stop_reason = "enough"
        before = weights(model)
        with pytest.raises(smhook.StopTraining, match="enough"):
            train(model, 1, optimizer)
        assert torch.equal(before["fc1.weight"], model.fc1.weight)
        evaluate(model.eval(), 1)
    assert modes_of(create_trial(out_dir)) == "TTE"


def test_a_forward_pass_that_writes_weights_is_no_update(out_dir):
    model = nn.Embedding(6, 3, max_norm=0.1)
    optimizer = sgd(model)
    with hook_on(out_dir, model):
        for _ in range(2):
            optimizer.zero_grad()
            for row in range(3):
                output = model(torch.tensor([row]))
                model(torch.tensor([row + 3]))
                output.sum().backward()
            optimizer.step()
    assert modes_of(create_trial(out_dir)) == "TT"


def test_an_optimizer_made_for_an_earlier_copy_still_counts_steps(out_dir):
    original = seeded()
    optimizer, model = sgd(original), copy.deepcopy(original)
    with hook_on(out_dir, model):
        train(model, 3, optimizer)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "TTT"
    assert trial.tensor("update/Net_fc1.weight").reduction_value(2, "l2") == 0


def test_steps_that_save_nothing_are_counted_alike(tmp_path):
    def run(every, selected):
        model, folder = seeded(), tmp_path / f"{selected}{every}"
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
        with hook_on(folder, model, every=every, include_collections=[selected]) as hook:
            train(model, 110, optimizer)  # until no listener follows every step
            for x, y in batches(4):
                train(model, 3, optimizer)
                hook.save_scalar("mark", 1)
                train(model, 3, optimizer)
                hook.flush()
                train(model, 2, optimizer, lambda x: model(x) + model(-x))
                evaluate(model, 1)
                optimizer.step(lambda x=x, y=y: F.cross_entropy(model(x), y).backward())
                scaler.scale(model(x).sum() * torch.inf).backward()
                scaler.step(optimizer)
                scaler.update()
                with hook.step():
                    train(model, 2, optimizer)
            return hook.state_dict(), create_trial(hook.out_dir) if hook.flush() else None

    counts, dense = run(1, "all")
    assert counts["steps"]["TRAIN"] == 154
    for every, selected in [(7, "all"), (1, "losses")]:
        same_counts, light = run(every, selected)
        assert same_counts["steps"] == counts["steps"]
        assert light.tensor("scalar/mark").steps(modes.TRAIN) == [112, 123, 134, 145]
        assert series(light, "loss", modes.TRAIN) == series(dense, "loss", modes.TRAIN)[::every]


def test_weights_that_are_perturbed_and_put_back_are_no_update(out_dir):
    model = seeded()
    optimizer = sgd(model)
    with hook_on(out_dir, model):
        for x, y in batches(3):
            for shift in (0.01, -0.01):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                model.fc1.bias.data += shift
            optimizer.step()
    assert modes_of(create_trial(out_dir)) == "TTT"


def test_loading_weights_after_a_trial_run_is_no_update(out_dir):
    model = seeded()
    with hook_on(out_dir, model, save_all=True):
        model(batches(1)[0][0])
        model.load_state_dict(Net().state_dict())
        truth = train(model, 2)
    trial = create_trial(out_dir)
    assert modes_of(trial) == "ETT"
    assert_stored(trial, "Net_fc1.weight", 0, truth[0]["weights"]["fc1.weight"], modes.TRAIN)


@pytest.mark.parametrize("calls_eval", [True, False])
def test_a_batch_through_two_models_is_one_step(out_dir, calls_eval):
    both = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)))
    optimizer = sgd(both)
    with hook_on(out_dir, *both):
        for _ in range(2):
            train(both.train(), 2, optimizer)
            evaluate(both.train(not calls_eval), 3)
    assert modes_of(create_trial(out_dir)) == "TTEEE" * 2


def test_a_loop_of_manual_steps_can_evaluate_after_it_was_stopped(out_dir):
    model = seeded()
    ((x, y),) = batches(1)
    with hook_on(out_dir, model, on_finding="stop", rules=True) as hook:
        with pytest.raises(smhook.StopTraining), hook.step():
            (F.cross_entropy(model(x), y) * torch.nan).backward()
        with torch.no_grad():
            model.eval()(x)
    assert modes_of(create_trial(out_dir)) == "TE"
