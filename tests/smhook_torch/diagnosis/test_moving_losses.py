"""A loss that need not fall is told from one that should by what tensors do."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from tests.smhook_torch.diagnosis import agents
from tests.smhook_torch.diagnosis.agents import mlp, noise, refresh, states
from tests.smhook_torch.diagnosis.trainings import alarms, hooked

PLAIN_CALL = nn.Module._call_impl


def run(out_dir, net, loss, steps, rate=0.01):
    optimizer = torch.optim.Adam(net.parameters(), rate)
    with hooked(out_dir, net):
        for step in range(steps):
            optimizer.zero_grad()
            loss(step).backward()
            optimizer.step()
    return smhook.check(out_dir)


def reasons(result):
    return {each.rule: each.reason for each in result.skipped}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (agents.episodes, "chose"),
        (agents.episodes_without_baseline, "chose"),
        (agents.bandit, "chose"),
        (agents.gaussian_policy, "chose"),
        (agents.clipped_ratio, "chose"),
        (agents.best_of_its_own_choices, "chose"),
        (agents.q_learning, "targets"),
        (agents.soft_target, "targets"),
        (agents.own_next_values, "targets"),
        (agents.averaged_teacher, "targets"),
        (agents.growing_sum, "ever more"),
    ],
)
def test_a_loss_that_moves_is_not_judged(out_dir, make, words):
    result = run(out_dir, net := mlp(), make(net), 27)
    assert result.findings == []
    for rule in ("loss_not_decreasing", "loss_spike", "overfit", "overtraining"):
        assert words in reasons(result)[rule]
    assert {"dead_relu", "missing_zero_grad"} <= set(result.passed)


@pytest.mark.parametrize(
    "make",
    [
        agents.frozen_teacher,
        agents.frozen_reference,
        agents.sampled_latents,
        agents.weighted_denoising,
        agents.masked_sequences,
        agents.validated,
        agents.validated_on_more,
        agents.validated_on_new_batches,
        agents.scored_on_its_own_batch,
        agents.wrong_sign,
    ],
)
def test_a_supervised_fault_that_looks_alike_is_named(out_dir, make):
    net = mlp()
    nn.init.normal_(net[-1].weight, std=0.02)  # or the loss falls as the outputs lose their noise
    nn.init.zeros_(net[-1].bias)
    run(out_dir, net, make(net), 80)
    assert alarms(out_dir) == [("loss_not_decreasing", None)]


@pytest.mark.parametrize("is_refreshed", [True, False])
def test_a_jump_waits_for_a_look_at_the_teacher(out_dir, is_refreshed):
    net, teacher, other = mlp(), mlp(), mlp()
    nn.init.constant_(other[-1].bias, 5)

    def loss(step):
        if step == 30 and is_refreshed:
            refresh(teacher, other)
        with torch.no_grad():
            goal = teacher(x := states()) + 5 * (step == 30 and not is_refreshed)
        return F.mse_loss(net(x), goal)

    run(out_dir, net, loss, 52)
    assert alarms(out_dir) == [("loss_spike", None)] * (not is_refreshed)


def test_calls_are_watched_for_the_first_steps_only(out_dir):
    net, watched = mlp(), []

    def loss(step):
        scores = net(states())
        watched.append(nn.Module._call_impl is not PLAIN_CALL)
        return F.mse_loss(scores, noise())

    run(out_dir, net, loss, 30)
    assert watched == [True] * 8 + [False] * 22
    run(out_dir, net, loss, 2)
    assert nn.Module._call_impl is PLAIN_CALL


def test_a_compiled_teacher_is_not_disturbed(out_dir):
    torch.compiler.reset()
    net = mlp()
    teacher = torch.compile(copy.deepcopy(net), backend="eager", fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = run(out_dir, net, agents.q_learning(net, teacher), 10)
    assert result.findings == []


class TwoResults(nn.Module):
    def __init__(self, returns_both):
        super().__init__()
        self.body, self.summary, self.returns_both = mlp(), nn.Linear(4, 4), returns_both

    def forward(self, x):
        x = self.body(x)
        return {"all": x, "summary": self.summary(x).tanh() if self.returns_both else None}


@pytest.mark.parametrize("call", ["__call__", "forward"])
@pytest.mark.parametrize(("is_returned", "severity"), [(True, "info"), (False, "warning")])
def test_a_result_that_the_script_leaves_aside_is_no_fault(out_dir, is_returned, severity, call):
    net = nn.ModuleDict({"encoder": TwoResults(is_returned), "pooler": nn.Linear(4, 4)})
    net.forward = lambda x: net.pooler(getattr(net.encoder, call)(x)["all"])
    (finding,) = run(out_dir, net, lambda step: F.mse_loss(net(states()), noise()), 10).findings
    assert (finding.layer, finding.severity) == ("encoder.summary", severity)


@pytest.mark.parametrize(("factor", "found"), [(1, []), (0, ["all_zero"])])
def test_only_a_layers_main_output_must_not_be_zero(out_dir, factor, found):
    net = nn.ModuleDict({"body": mlp(), "side": nn.Module()})
    net.side.forward = lambda x: (torch.zeros(32).long(), factor * x, torch.zeros(32, 4))
    net.forward = lambda x: net.body(x + net.side(x)[1])
    result = run(out_dir, net, lambda step: F.mse_loss(net(states()), noise()), 12)
    assert [each.rule for each in result.findings] == found


@pytest.mark.parametrize(
    ("loss_of", "classes"),
    [
        (lambda x: F.mse_loss(x, noise()), None),
        (lambda x: F.cross_entropy(x, torch.randint(4, (32,)), label_smoothing=0.1), 4),
        (lambda x: F.cross_entropy(x.view(4, 8, 4), torch.randint(8, (4, 4))), 8),
        (lambda x: -(x.log_softmax(-1) * noise().softmax(1)).sum(1).mean(), 4),
        (lambda x: F.binary_cross_entropy_with_logits(x, noise().sigmoid()), 2),
    ],
)
def test_only_a_cross_entropy_has_classes(out_dir, loss_of, classes):
    run(out_dir, net := mlp(), lambda step: loss_of(net(states())), 1)
    (step,) = smhook.create_trial(out_dir).iter_steps()
    assert step.scalars.get("probe/classes") == classes


@pytest.mark.parametrize("every", [1, 1000])
def test_a_target_network_whose_gradients_are_not_stopped(out_dir, every):
    net = mlp()
    target, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters())
    with hooked(out_dir, net, target):
        for step in range(1, 13):
            optimizer.zero_grad()
            F.mse_loss(net(states())[:, 0], 1 + target(states()).amax(1)).backward()
            optimizer.step()
            if step % every == 0:
                refresh(target, net, 0.1)
    result = smhook.check(out_dir)
    assert "parameter_not_updated" in result.passed
    assert "targets" in reasons(result)["loss_spike"]


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_layer_that_is_updated_by_hand_beside_an_optimizer(out_dir, by_hand):
    net = mlp()
    optimizer = torch.optim.Adam(net[0].parameters())
    with hooked(out_dir, net):
        for _ in range(12):
            net.zero_grad()
            F.mse_loss(net(states()), noise()).backward()
            optimizer.step()
            for each in net[2].parameters() if by_hand else ():
                each.data -= 0.01 * each.grad
    assert alarms(out_dir) == [("parameter_not_updated", "2")] * (not by_hand)
