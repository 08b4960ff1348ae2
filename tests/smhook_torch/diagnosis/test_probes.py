"""Planted faults and their healthy look-alikes, through the default hook and the default rules."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import smhook
from tests.smhook_torch.diagnosis.trainings import Net, alarms, batch, hooked, train

STEPS = 80


class Mlp(nn.Module):
    def __init__(self, activation, last=None):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.act1, self.act2 = activation, copy.deepcopy(activation)
        self.last = last

    def forward(self, x):
        x = self.fc3(self.act2(self.fc2(self.act1(self.fc1(x)))))
        return self.last(x) if self.last else x


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.relu, self.head = nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Linear(32, 4)

    def forward(self, x):
        x = self.relu(self.norm(self.conv1(x.view(-1, 2, 2, 2))))
        return self.head(self.relu(self.conv2(x)).flatten(1))


def notes(out_dir, kind):
    return [each.data for each in smhook.create_trial(out_dir).notes(kind)]


def probes(out_dir, prefix):
    """The last value of each probe, by layer."""
    trial = smhook.create_trial(out_dir)
    tensors = {x.layer: trial.tensor(x.name) for x in trial.infos() if x.name.startswith(prefix)}
    return {layer: float(x.value(x.steps()[-1])) for layer, x in tensors.items()}


def loop(out_dir, model, body, steps=STEPS, parameters=None):
    optimizer = torch.optim.Adam(parameters or model.parameters(), 0.005)
    with hooked(out_dir, model):
        for step in range(steps):
            body(optimizer, *batch(step))


@pytest.mark.parametrize(
    "model",
    [
        lambda: Mlp(nn.ReLU()),
        lambda: Mlp(torch.tanh),
        ConvNet,
        lambda: Net(True),
        lambda: Net(False),
    ],
)
@pytest.mark.parametrize("parts", [1, 3])
def test_healthy_loops_pass_the_rules_that_the_probes_feed(out_dir, model, parts):
    train(out_dir, model(), steps=STEPS, parts=parts, clip=5.0)
    result = smhook.check(out_dir)
    assert result.findings == []
    fed = {"parameter_not_updated", "missing_zero_grad", "double_softmax", "repeated_batch"}
    assert fed <= set(result.passed)


@pytest.mark.parametrize(("activation", "layer"), [(nn.ReLU(True), "act2"), (F.relu, "fc2")])
def test_dead_units(anywhere, out_dir, activation, layer):
    model = Mlp(activation)
    nn.init.constant_(model.fc2.bias[:30], -10)
    train(out_dir, model, steps=STEPS)
    assert probes(out_dir, "probe/dead/")[layer] >= 30 / 32
    assert alarms(out_dir) == [("dead_relu", layer)]


def test_a_convolutions_units_are_its_channels_and_a_shared_relu_counts_twice(out_dir):
    model = ConvNet()
    nn.init.constant_(model.conv2.bias[:6], -10)
    train(out_dir, model, steps=10)
    trial = smhook.create_trial(out_dir)
    shares = [float(trial.tensor(x).value(9)) for x in trial.tensor_names(regex="probe/dead/")]
    assert sorted(shares) == [0, 0.75]


@pytest.mark.parametrize(("activation", "layer"), [(nn.Tanh(), "act1"), (torch.sigmoid, "fc1")])
def test_saturated_units(anywhere, out_dir, activation, layer):
    model = Mlp(activation)
    nn.init.normal_(model.fc1.weight, std=30)
    train(out_dir, model, steps=STEPS)
    assert ("saturated_activation", layer) in alarms(out_dir)


@pytest.mark.parametrize("last", [nn.Sigmoid(), torch.sigmoid])
def test_gates_formulas_and_the_models_output_may_saturate(out_dir, last):
    model = Mlp(lambda x: x * torch.sigmoid(x) + torch.tanh(30 * x), last)
    train(out_dir, model, steps=3, loss_of=lambda x, y: F.mse_loss(x, F.one_hot(y, 4).float()))
    assert probes(out_dir, "probe/saturated/") == {}


@pytest.mark.parametrize(
    ("last", "loss_of", "layer"),
    [
        (nn.Softmax(1), nn.CrossEntropyLoss(), "last"),
        (lambda x: x.softmax(1), F.cross_entropy, "fc3"),
        (nn.Softmax(1), nn.CrossEntropyLoss(label_smoothing=0.1), "last"),
        (nn.Softmax(1), F.nll_loss, "last"),
        (
            nn.Sigmoid(),
            lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], (y < 2).float()),
            "last",
        ),
    ],
)
def test_double_softmax(out_dir, last, loss_of, layer):
    train(out_dir, Mlp(nn.ReLU(), last), loss_of=loss_of, steps=30)
    assert alarms(out_dir) == [("double_softmax", layer)]


def test_double_softmax_in_a_compiled_model(anywhere, out_dir):
    torch.compiler.reset()
    train(out_dir, torch.compile(Mlp(nn.ReLU(), nn.Softmax(1)), backend="aot_eager"), steps=30)
    assert [rule for rule, _ in alarms(out_dir)] == ["double_softmax"]


@pytest.mark.parametrize(
    ("last", "loss_of"),
    [
        (nn.LogSoftmax(1), F.cross_entropy),
        (nn.LogSoftmax(1), F.nll_loss),
        (nn.Softmax(1), lambda x, y: F.nll_loss(x.log(), y)),
    ],
)
def test_one_softmax_is_fine(out_dir, last, loss_of):
    train(out_dir, Mlp(nn.ReLU(), last), loss_of=loss_of, steps=30)
    assert alarms(out_dir) == []


def test_a_layer_outside_the_optimizer(out_dir):
    model = Mlp(nn.ReLU())
    optimizer = torch.optim.Adam([*model.fc1.parameters(), *model.fc3.parameters()], 0.005)
    train(out_dir, model, optimizer=optimizer, steps=STEPS)
    assert alarms(out_dir) == [("parameter_not_updated", "fc2")]


def test_a_layer_cut_off_from_the_loss(out_dir):
    model = Mlp(nn.ReLU())
    model.act1 = nn.Sequential(nn.ReLU())
    model.act1.register_forward_hook(lambda module, args, output: output.detach())
    train(out_dir, model, steps=STEPS)
    assert alarms(out_dir) == [("parameter_not_updated", "fc1")]


class Heads(nn.Module):
    """`choose(step)` gives the head whose turn it is."""

    def __init__(self, count, choose):
        super().__init__()
        self.body, self.choose, self.calls = nn.Linear(8, 16), choose, 0
        self.heads = nn.ModuleList(nn.Linear(16, 4) for _ in range(count))

    def forward(self, x):
        self.calls += 1
        return self.heads[self.choose(self.calls - 1)](self.body(x).relu())


def train_heads(out_dir, model, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    train(out_dir, model, optimizer=optimizer, steps=steps)
    return smhook.check(out_dir, rules=["parameter_not_updated"])


@pytest.mark.parametrize(
    ("count", "choose", "steps"),
    [
        (16, lambda step: random.Random(step).randrange(16), 150),
        (12, lambda step: step % 12, 30),
        (2, lambda step: step // 120, 130),  # a second task, which begins after the last look
    ],
)
def test_heads_that_take_turns_are_fine(out_dir, count, choose, steps):
    result = train_heads(out_dir, Heads(count, choose), steps)
    assert result.findings == [] and "parameter_not_updated" in result.passed


def test_a_run_that_ends_before_every_head_has_had_a_turn_is_not_judged(out_dir):
    result = train_heads(out_dir, Heads(40, lambda step: step), 20)
    assert result.findings == [] and "layers take turns" in result.skipped[0].reason


@pytest.mark.parametrize(("count", "steps"), [(2, 20), (4, 60)])
def test_a_head_that_never_runs_is_named(out_dir, count, steps):
    result = train_heads(out_dir, Heads(count, lambda step: step % (count - 1)), steps)
    (finding,) = result.findings
    assert (finding.layer, finding.severity) == (f"heads.{count - 1}", "warning")
    assert "1 more parameters" in finding.message


def test_a_layer_that_runs_and_is_cut_off_is_named_while_the_job_runs(out_dir):
    model = Mlp(nn.ReLU())
    model.act1.register_forward_hook(lambda module, args, output: output.detach())
    with pytest.raises(smhook.StopTraining, match="parameter_not_updated"):
        train(out_dir, model, steps=STEPS, on_finding="stop")
    assert max(smhook.create_trial(out_dir).steps()) < 12


def test_frozen_layers_in_eval_mode_and_a_teacher_are_on_purpose(out_dir):
    model, teacher = Net(), Net().eval()
    model.block.requires_grad_(False).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    with hooked(out_dir, model, teacher):
        for step in range(STEPS):
            x, y = batch(step)
            optimizer.zero_grad()
            with torch.no_grad():
                target = teacher(x)
            logits = model(x)
            (F.cross_entropy(logits, y) + 0.01 * F.mse_loss(logits, target)).backward()
            optimizer.step()
    assert alarms(out_dir) == []


CLEARINGS = {
    "none": lambda optimizer: optimizer.zero_grad(),
    "zeros": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "data": lambda optimizer: [
        x.grad.data.zero_() for x in optimizer.param_groups[0]["params"] if x.grad is not None
    ],
    "missing": lambda optimizer: None,
}


@pytest.mark.parametrize("clearing", CLEARINGS)
def test_missing_zero_grad(anywhere, out_dir, clearing):
    model = Mlp(nn.ReLU())

    def body(optimizer, x, y):
        loss = F.cross_entropy(model(x), y)
        CLEARINGS[clearing](optimizer)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    loop(out_dir, model, body)
    assert alarms(out_dir) == [("missing_zero_grad", None)] * (clearing == "missing")


def test_a_gans_critic_gathers_gradients_that_it_never_uses(out_dir):
    generator, critic = Net(), nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(), nn.Linear(16, 1))
    of_generator, of_critic = (torch.optim.Adam(x.parameters()) for x in (generator, critic))

    def loss(samples, label):
        return F.binary_cross_entropy_with_logits(critic(samples), torch.full((32, 1), label))

    with hooked(out_dir, generator, critic):
        for step in range(STEPS):
            fake = generator(torch.randn(32, 8))
            of_critic.zero_grad()
            (loss(fake.detach(), 0.0) + loss(batch(step, width=4)[0], 1.0)).backward()
            of_critic.step()
            of_generator.zero_grad()
            loss(fake, 1.0).backward()
            of_generator.step()
    assert alarms(out_dir) == []
    assert "missing_zero_grad" in smhook.check(out_dir).passed


def is_excused_as_a_gan(out_dir):
    reasons = {each.rule: each.reason for each in smhook.check(out_dir).skipped}
    return "GAN" in reasons.get("loss_not_decreasing", "")


@pytest.mark.parametrize("style", ["plain", "undetached", "frozen", "maker first", "steps last"])
def test_a_gan_in_any_style_is_not_judged_by_its_loss(out_dir, style):
    maker, critic = nn.Linear(8, 8), nn.Linear(8, 1)
    optimizers = {each: torch.optim.SGD(each.parameters(), 0.01) for each in (maker, critic)}
    turns = [maker, critic] if style in ("maker first", "steps last") else [critic, maker]
    with hooked(out_dir, maker, critic):
        for step in range(12):
            for model in turns:
                for each in turns:
                    each.requires_grad_(each is model or style != "frozen")
                fake = maker(torch.randn(32, 8))
                if model is maker:
                    loss = F.softplus(-critic(fake))
                else:
                    fake = fake if style == "undetached" else fake.detach()
                    loss = F.softplus(critic(fake)) + F.softplus(-critic(batch(step)[0]))
                optimizers[model].zero_grad()
                loss.mean().backward()
                if style != "steps last":
                    optimizers[model].step()
            for model in turns if style == "steps last" else ():
                optimizers[model].step()
    assert is_excused_as_a_gan(out_dir)


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("style", ["one optimizer", "two optimizers", "accumulated", "apart"])
def test_two_models_without_rivalry_are_judged(out_dir, style, learns):
    torch.manual_seed(0)
    models = [nn.Linear(8, 4 if style == "apart" else 8), nn.Linear(8, 4)]
    whole = nn.Sequential(*models)
    owners = [whole] if style == "one optimizer" else models
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in owners]
    turns = [(whole, optimizers)]
    if style == "apart":
        for model in models:  # or the sum of the losses would fall, as they lose their noise
            nn.init.normal_(model.weight, std=0.02)
            nn.init.zeros_(model.bias)
        turns = [(model, [each]) for model, each in zip(models, optimizers, strict=True)]
    with hooked(out_dir, *models):
        for step in range(120):
            for model, its_own in turns:
                for part in range(1 + (style == "accumulated")):
                    x, y = batch(2 * step + part)
                    F.cross_entropy(model(x), y if learns else torch.randint(4, (32,))).backward()
                for optimizer in its_own:
                    optimizer.step()
                    optimizer.zero_grad()
    assert alarms(out_dir) == [("loss_not_decreasing", None)] * (not learns)
    assert ("loss_not_decreasing" in smhook.check(out_dir).passed) == learns


@pytest.mark.parametrize("forgotten", [None, "train", "eval", "all but dropout"])
def test_wrong_mode(out_dir, forgotten):
    model = Net()

    def body(optimizer, x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if optimizer.state[model.head.bias]["step"] % 10 == 0:
            model.train(forgotten == "eval")
            if forgotten == "all but dropout":  # Monte Carlo dropout
                model.block.drop.train()
            with torch.no_grad():
                for number in range(3):
                    model(batch(1000 + number)[0])
            model.train(forgotten != "train")

    loop(out_dir, model, body)
    assert alarms(out_dir) == [("wrong_mode", "block.norm")] * (forgotten in ("train", "eval"))


def test_repeated_batch(out_dir):
    x, y = batch(0, rows=640)
    train(out_dir, Mlp(nn.ReLU()), data=lambda number: (x[:32], y[:32]), steps=STEPS)
    assert alarms(out_dir) == [("repeated_batch", None)]


@pytest.mark.parametrize("rows", [64, 100, 128])
@pytest.mark.parametrize("is_copied", [False, True])
def test_training_on_all_the_data_at_once(out_dir, rows, is_copied):
    x, y = batch(0, rows)
    train(out_dir, Mlp(nn.ReLU()), data=lambda n: (x.clone() if is_copied else x, y), steps=STEPS)
    assert alarms(out_dir) == []


@pytest.mark.parametrize(("examples", "fires"), [(24, False), (480, True)])
def test_a_loader_that_is_restarted_on_every_step(out_dir, examples, fires):
    loader = DataLoader(TensorDataset(*batch(0, examples)), 24)
    train(out_dir, Mlp(nn.ReLU()), data=lambda number: next(iter(loader)), steps=12)
    assert alarms(out_dir) == [("repeated_batch", None)] * fires


def test_class_counts_from_a_functional_loss_leave_out_ignored_labels(out_dir):
    labels = torch.tensor([0] * 20 + [1] * 8 + [2] + [3] * 3)
    ignoring = lambda x, y: F.cross_entropy(x, y, ignore_index=3)  # noqa: E731
    train(out_dir, Net(), data=lambda n: (batch(n)[0], labels), loss_of=ignoring, steps=1)
    (counted,) = notes(out_dir, "classes")
    assert [sum(row) for row in counted["counts"]] == [20, 8, 1, 0]


def test_tokens_are_not_counted_as_classes(out_dir):
    def of_tokens(logits, y):
        return F.cross_entropy(logits.view(4, 8, 4).view(-1, 4), y)

    train(out_dir, Net(), loss_of=of_tokens, steps=1)
    assert notes(out_dir, "classes") == []


def test_float16_without_a_scaler_underflows(out_dir):
    def tiny(logits, y):
        return F.cross_entropy(logits, y) * 1e-6

    model = Mlp(nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    train(out_dir, model, autocast=torch.float16, loss_of=tiny, optimizer=optimizer, steps=STEPS)
    assert [rule for rule, _ in alarms(out_dir)] == ["half_precision_range"]


def test_a_smdebug_rule_stops_the_loop(out_dir):
    class Third(smhook.Rule):
        action_str = '{"name": "stoptraining"}'

        def invoke_at_step(self, step):
            return step == 3

    with pytest.raises(smhook.StopTraining, match="third at TRAIN step 3"):
        train(out_dir, Net(), rules=["default", Third])
    assert smhook.create_trial(out_dir).status == "stopped"


@pytest.mark.parametrize(("rows", "fires"), [(2, False), (64, True)])
def test_hard_examples_in_an_epochs_short_last_batch_are_no_spike(out_dir, rows, fires):
    def data(number):
        x, y = batch(number, rows if number == 37 else 64)
        return (3 * x, x[:, :4].argmin(1)) if number == 37 else (x, y)

    model = Mlp(nn.ReLU())
    train(
        out_dir, model, data=data, optimizer=torch.optim.Adam(model.parameters(), 0.004), steps=45
    )
    assert alarms(out_dir) == [("loss_spike", None)] * fires
