"""What a quiet step asks of an accelerator. A stream that runs only when waited for stands in."""

import math
import threading
from collections import Counter, deque

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import smhook
from smhook_torch.tensors import devices
from tests.smhook_torch.diagnosis.trainings import (
    BAD,
    Net,
    arming,
    batch,
    hooked,
    incidents,
    the_incident,
    train,
)


class Stream:
    def __init__(self):
        self.queued, self.waited_for, self.threads = deque(), [], set()

    def run(self, until=None):
        while self.queued and not (until and until.is_complete):
            copy = self.queued.popleft()
            copy.host.copy_(copy.source)
            copy.is_complete = True


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()

    class LateTransfer:
        def __init__(self, tensor):
            self.source, self.is_complete = tensor.detach().clone(), False
            self.host = torch.zeros_like(self.source)
            stream.queued.append(self)
            stream.threads.add(threading.get_ident())

        def wait(self):
            if not self.is_complete:
                stream.waited_for.append(self.source)
                stream.threads.add(threading.get_ident())
                stream.run(until=self)
            return self.host

    monkeypatch.setattr(devices, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(devices, "Transfer", LateTransfer)
    return stream


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def step(model, optimizer, parts=1, scaler=None):
    scaler, losses = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    optimizer.zero_grad()
    for part in range(parts):
        losses.append(F.cross_entropy(model(batch(part)[0]), batch(part)[1]))
        scaler.scale(losses[-1]).backward()
    scaler.step(optimizer)
    scaler.update()
    return losses


def added_to_a_quiet_step(out_dir, depth, parts=1, is_scaled=False):
    counts = []
    for is_hooked in (False, True):
        model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(depth)])
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        with hooked(out_dir / str(is_hooked), *[model] * is_hooked):
            for _ in range(21):  # the next has no sample of the weights
                step(model, optimizer, parts, scaler)
            with Operations() as operations:
                step(model, optimizer, parts, scaler)
        counts.append(operations.counts)
    del counts[1]["detach"]  # it asks nothing of a device
    return counts[1] - counts[0]


@pytest.mark.parametrize(("parts", "is_scaled"), [(1, False), (3, False), (1, True)])
def test_a_quiet_step_reads_nothing_and_takes_norms_once(tmp_path, stream, parts, is_scaled):
    added = added_to_a_quiet_step(tmp_path, 2, parts, is_scaled)
    assert (added["_local_scalar_dense"], added["_foreach_norm"]) == (0, 1)


def test_a_quiet_steps_operations_do_not_grow_with_the_model(tmp_path, stream):
    small, large = (added_to_a_quiet_step(tmp_path / str(x), x) for x in (2, 20))
    assert small == large and large.total() <= 20


def test_only_the_loss_is_waited_for_and_late_norms_are_right(out_dir, stream):
    model, losses, norms = Net(), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with hooked(out_dir, model):
        for number in range(30):
            if number == 12:
                losses, stream.waited_for = [], []
            losses += step(model, optimizer)
            norms.append(float(nn.utils.get_total_norm([x.grad for x in model.parameters()])))
        assert stream.waited_for == losses
    stored = smhook.create_trial(out_dir).tensor("gradient_norm")
    assert [float(stored.value(x)) for x in stored.steps()] == pytest.approx(norms)


def test_the_timer_commits_during_a_hang_without_the_device(out_dir, stream):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with hooked(out_dir, model, flush_secs=0.1) as hook:
        for _ in range(3):
            step(model, optimizer)
        hook.save_tensor("late", torch.ones(3))
        trial = smhook.create_trial(out_dir)
        trial.wait_for_steps([1])
        assert trial.steps() == [0, 1]
        stream.run()
        trial.wait_for_steps([2])
        assert trial.tensor("late").value(2).tolist() == [1, 1, 1]
        assert stream.threads == {threading.get_ident()}


def test_a_nan_in_the_gradients_alone_is_put_on_its_own_step(out_dir, stream):
    model = Net()
    train(out_dir, model, arming(model.block.trap, "sqrt_at_0"), clip=0.1)
    assert the_incident(out_dir) == (BAD, "unknown", "block.norm")
    assert 'incidents="full"' in incidents(out_dir)[0].data["detail"]
    assert smhook.check(out_dir).findings[0].step == BAD


def test_behind_a_fused_scaler_a_fault_that_lasts_is_replayed(out_dir, stream):
    model = Net()

    def plant(number, part, x):
        return arming(model.block.trap, "sqrt_at_0", at=max(number, BAD))(number, part, x)

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    train(out_dir, model, plant, steps=BAD + 5, optimizer=optimizer, scaler=scaler)
    found, *cause = the_incident(out_dir)
    assert cause == ["backward", "block.trap"] and found <= BAD + 2
    assert smhook.create_trial(out_dir).tensor("update_skipped").value(BAD) == 1


def test_bad_targets_are_the_batchs(out_dir, stream):
    def data(number):
        x = batch(number)[0]
        return x, x[:, :4] * (math.nan if number == BAD else 1)

    train(out_dir, Net(), data=data, loss_of=F.mse_loss)
    assert the_incident(out_dir)[:2] == (BAD, "batch")


@pytest.mark.parametrize("is_scaled", [False, True])
def test_an_update_that_comes_early_has_its_norm_from_before_clipping(out_dir, anywhere, is_scaled):
    model, norms = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu", 8.0, enabled=is_scaled)
    with hooked(out_dir, model):
        for parts in (3, 3, 2, 3, 1, 4):
            optimizer.zero_grad()
            for x, y in map(batch, range(parts)):
                scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.unscale_(optimizer)
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1e-3)))
            scaler.step(optimizer)
            scaler.update()
    stored = smhook.create_trial(out_dir).tensor("gradient_norm")
    assert [float(stored.value(x)) for x in range(6)] == pytest.approx(norms, rel=1e-5)
