"""A quiet step on a real GPU. diagnosis/test_device_waits.py does the same with a stand-in."""

import copy
import math
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from tests.smhook_torch.diagnosis.trainings import (
    BAD,
    Net,
    arming,
    batch,
    hooked,
    the_incident,
    train,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on_gpu(number):
    return tuple(each.cuda() for each in batch(number))


def step(model, optimizer, data, scaler):
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(data[0]), data[1])).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_quiet_step_does_not_wait_for_its_backward_pass(out_dir, is_scaled):
    model, data = Net().cuda(), on_gpu(0)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(enabled=is_scaled)
    with hooked(out_dir, model):
        for _ in range(BAD):
            step(model, optimizer, data, scaler)
        model.stem.weight.register_hook(lambda gradient: torch.cuda._sleep(2_000_000_000))
        step(model, optimizer, data, scaler)
        model(data[0])
        assert not torch.cuda.current_stream().query()
    assert len(smhook.create_trial(out_dir).tensor("gradient_norm").steps()) == BAD + 1


def test_weights_are_unchanged_and_norms_are_right(out_dir):
    models = [Net().cuda().eval()]
    models.append(copy.deepcopy(models[0]))
    for folder, model in zip((None, out_dir), models, strict=True):
        train(folder, model, data=on_gpu, parts=2)
    assert all(map(torch.equal, *(each.parameters() for each in models)))
    norm = float(nn.utils.get_total_norm([each.grad for each in models[0].parameters()]))
    stored = smhook.create_trial(out_dir).tensor("gradient_norm")
    assert stored.value(stored.steps()[-1]) == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "kept", "expected"),
    [
        ("log", "summary", ("forward", "block.trap")),
        ("sqrt_at_0", "summary", ("unknown", "block.norm")),
        ("sqrt_at_0", "full", ("backward", "block.trap")),
    ],
)
def test_the_first_nan(out_dir, fault, kept, expected):
    model = Net().cuda()
    train(out_dir, model, arming(model.block.trap, fault), data=on_gpu, incidents=kept)
    assert the_incident(out_dir) == (BAD, *expected)


def test_bad_targets_are_the_batchs(out_dir):
    def data(number):
        x = on_gpu(number)[0]
        return x, x[:, :4] * (math.nan if number == BAD else 1)

    train(out_dir, Net().cuda(), data=data, loss_of=F.mse_loss)
    assert the_incident(out_dir)[:2] == (BAD, "batch")


def test_the_timer_commits_a_step_during_a_graphs_capture(out_dir):
    model, values = Net().cuda(), torch.zeros(4, device="cuda")
    optimizer, graph = torch.optim.SGD(model.parameters()), torch.cuda.CUDAGraph()
    with hooked(out_dir, model, flush_secs=2):
        step(model, optimizer, on_gpu(0), torch.amp.GradScaler(enabled=False))
        with torch.cuda.graph(graph):
            values += 1
            time.sleep(3)
        assert smhook.create_trial(out_dir).steps() == [0]
    graph.replay()
    assert values.tolist() == [1] * 4
