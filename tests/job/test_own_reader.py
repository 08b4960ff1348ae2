"""A trial in the training process, as in a notebook."""

import threading

import pytest

import smhook
from smhook.job import lifecycle
from smhook.reader import step_axis
from tests.helpers import record

OWN_WRITERS = list(step_axis.own_writers)


@pytest.fixture
def hook(out_dir, monkeypatch):
    monkeypatch.setattr(step_axis, "own_writers", OWN_WRITERS)
    return smhook.BaseHook(out_dir, flush_secs=3600, strict=True)


def train(hook, steps):
    for _ in range(steps):
        record(hook, {"loss": 1.0})


def test_it_sees_every_finished_step_and_flushes_only_for_news(hook, monkeypatch):
    train(hook, 100)
    trial = smhook.create_trial(hook.out_dir)
    assert len(trial.steps()) == 100
    train(hook, 3)
    assert len(trial.tensor("loss").series().steps) == 103
    hook.save_scalar("late", 1)
    assert trial.tensor("scalar/late").steps() == [102]
    monkeypatch.setattr(hook, "flush", lambda timeout: pytest.fail("flushed"))
    assert trial.status == "running" and lifecycle.open_hooks(smhook.BaseHook) == [hook]


def test_it_leaves_alone_a_hook_that_another_thread_is_driving(hook, monkeypatch):
    trained, go_on, flushes, flush = threading.Event(), threading.Event(), [], hook.flush
    monkeypatch.setattr(hook, "flush", lambda timeout: flushes.append(flush(timeout)))
    thread = threading.Thread(target=lambda: (train(hook, 5), trained.set(), go_on.wait(60)))
    thread.start()
    trained.wait(60)
    trial = smhook.create_trial(hook.out_dir, timeout=60)
    assert not flushes
    go_on.set()
    thread.join()
    assert (len(trial.steps()), flushes) == (5, [True])
