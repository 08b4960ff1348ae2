"""Scripts whose loss jumps because they turn to something else, beside real faults in them."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import smhook
from smhook.rules.series import Course, Series
from tests.smhook_torch.diagnosis.spiking import AT, ROWS, Speller, of_tokens, text
from tests.smhook_torch.diagnosis.trainings import alarms, batch, hooked

TURN = 100


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.Tanh())
        self.classes, self.number = nn.Linear(32, 4), nn.Linear(32, 1)

    def forward(self, x, y, is_regression):
        if is_regression:
            return F.mse_loss(self.number(self.body(x))[:, 0], 2 + x[:, 0])
        return F.cross_entropy(self.classes(self.body(x)), y)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_tasks(out_dir, is_regression, steps, corrupt_at=None):
    model = TwoTasks()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with hooked(out_dir, model):
        for step in range(steps):
            x, y = batch(step, rows=128)
            y = (y + 1) % 4 if step == corrupt_at else y
            update(optimizer, model(x, y, is_regression(step)))


@pytest.mark.parametrize(
    ("is_regression", "steps"),
    [
        (lambda step: step >= TURN, 300),
        (lambda step: step % 60 == 59, 2000),  # more turns than the probe notes
    ],
)
def test_another_heads_loss_is_no_spike(out_dir, is_regression, steps):
    train_tasks(out_dir, is_regression, steps)
    assert smhook.check(out_dir).findings == []


def test_a_spike_after_the_turn_is_named(out_dir):
    train_tasks(out_dir, lambda step: step < TURN, 300, corrupt_at=280)
    assert [(x.rule, x.step) for x in smhook.check(out_dir).findings] == [("loss_spike", 280)]


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_second_stage_with_its_own_optimizer_is_judged_by_itself(out_dir, is_sound):
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
    with hooked(out_dir, model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for x, _ in map(batch, range(TURN)):
            update(optimizer, F.mse_loss(model(x), 0.1 * x[:, 4:]))
        optimizer = torch.optim.AdamW(model.parameters(), 0.003)
        for x, y in map(batch, range(TURN, 500)):
            y = y if is_sound else y[torch.randperm(len(y))]
            update(optimizer, F.cross_entropy(model(x), y))
    assert alarms(out_dir) == ([] if is_sound else [("loss_not_decreasing", None)])


@pytest.mark.parametrize(("steps", "severity"), [(40, "info"), (TURN, "warning")])
def test_another_dataset_is_told_from_another_shard(out_dir, steps, severity):
    model = Speller()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with hooked(out_dir, model):
        for data in text(examples=TURN * ROWS), text(examples=steps * ROWS).flip(1):
            for rows in DataLoader(data, ROWS):
                update(optimizer, of_tokens(model(rows[:, :-1]), rows[:, 1:]))
    (finding,) = smhook.check(out_dir).findings
    assert (finding.rule, finding.step, finding.severity) == ("loss_spike", TURN, severity)
    assert ("another dataset" in finding.message) == (severity == "info")


@pytest.mark.parametrize(
    ("reduction", "is_corrupt"), [("sum", False), ("sum", True), ("mean", True)]
)
def test_a_long_batch_excuses_only_a_sum_and_only_its_length(out_dir, reduction, is_corrupt):
    model = Speller()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with hooked(out_dir, model):
        for step in range(AT + 20):
            rows = text(range(ROWS) if is_corrupt and step == AT else (), ROWS, step)
            rows = rows if step == AT else rows[:, :5]
            scores, targets = model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()
            update(optimizer, F.cross_entropy(scores, targets, reduction=reduction))
    assert alarms(out_dir) == [("loss_spike", None)] * is_corrupt


def test_rare_long_batches_do_not_hide_that_a_sum_falls():
    lengths = random.Random(0).choices([8, 12, 16, 64], [10, 10, 10, 1], k=320)
    series = Series()
    for step, length in enumerate(lengths):
        series.add((64 if step > 240 and step % 12 == 0 else length) * (3 - step / 320))
    course = Course(series)
    assert course.late.mean > course.starts[-1].mean and course.fall > 0.1 * course.late.mean


@pytest.mark.parametrize("is_search", [True, False])
def test_a_search_for_the_rate_may_explode_and_a_warm_up_may_not(out_dir, is_search):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 1, 0.9)
    saved = copy.deepcopy(model.state_dict())
    with hooked(out_dir, model):
        for step in range(200):
            optimizer.param_groups[0]["lr"] = 1e-6 * 1.2**step if is_search else 0.02 * step
            update(optimizer, loss := F.cross_entropy(model(batch(step)[0]), batch(step)[1]))
            if loss > 20:
                break
        assert loss > 20
        model.load_state_dict(saved)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        for x, y in map(batch, range(100)):
            update(optimizer, F.cross_entropy(model(x), y))
    assert alarms(out_dir) == [("loss_spike", None)] * (not is_search)


@pytest.mark.parametrize(("rows", "step"), [(1, 799), (32, 200)])
def test_one_example_at_a_time_gets_more_steps_to_leave_guessing(out_dir, rows, step):
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.003)
    with hooked(out_dir, model):
        for number in range(900):
            x, y = batch(number, rows)[0], batch(-number - 1, rows)[1]
            update(optimizer, F.cross_entropy(model(x), y))
    found = [(x.rule, x.step) for x in smhook.check(out_dir).findings if x.severity != "info"]
    assert found == [("loss_not_decreasing", step)]
