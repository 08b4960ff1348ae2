"""A job that stands still, with ranks as threads and a watch that is quick to notice."""

import bdb
import contextlib
import sys
import threading
import time
from pathlib import Path

import pytest

import smhook
from smhook.job import attempt, stacks, stall_watch
from smhook.reader.stalls import read_stalls
from smhook.storage import LocalStore, open_store
from tests.jobs import wait_until

HASTY = {"stalled_training_rule": {"patience": 0.01}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(attempt, "TICK_SECS", 0.01)
    monkeypatch.setattr(stall_watch, "LEAST_SECS", 0.1)
    # The test itself works in the same process.
    monkeypatch.setattr(stacks.Effort, "was_busy", lambda self: False)


def read_shard(gate):
    password = "not-to-be-stored"  # noqa: F841
    gate.acquire()


def save_checkpoint(gate):
    gate.acquire()


def at_a_breakpoint(gate):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            gate.acquire()

    Debugger().run("pass")


class Rank:
    """Takes 10 steps, and calls `block` ahead of step 7, inside it or after them all."""

    def __init__(self, out_dir, block=read_shard, when="before", last_loss=1.0, **arguments):
        self.gate = threading.Semaphore(0)
        self.hook = smhook.BaseHook(out_dir, flush_secs=0.1, **arguments)
        self.error, self.closing_secs = None, 0
        self.thread = threading.Thread(target=self.train, args=[block, when, last_loss])
        self.thread.daemon = True
        self.thread.start()

    def train(self, block, when, last_loss):
        recorder = self.hook.recorder
        with contextlib.suppress(TimeoutError), self.hook, contextlib.ExitStack() as closing:
            closing.callback(lambda: time.sleep(self.closing_secs))
            for step in range(10):
                if (step, when) == (7, "before"):
                    block(self.gate)
                recorder.begin_step(smhook.modes.TRAIN)
                if (step, when) == (7, "inside"):
                    block(self.gate)
                if self.error:
                    raise self.error
                self.hook.record_loss(last_loss if step == 6 else 1.0)
                recorder.finish_step()
            if when == "after":
                block(self.gate)

    def go_on(self, error=None):
        self.error = error
        self.gate.release()
        self.thread.join(60)


def stored(out_dir, count=1):
    wait_until(lambda: len(read_stalls(open_store(out_dir), "000-000000")) == count)
    return read_stalls(open_store(out_dir), "000-000000")


def findings(out_dir, rules=HASTY):
    return smhook.check(out_dir, rules).findings


@pytest.mark.parametrize("closing_secs", [0, 0.5])
def test_the_awaited_rank_is_named_and_not_the_one_that_raises(out_dir, webhook, closing_secs):
    group = {"world_size": 2, "rules": HASTY, "notify": webhook.url}
    victim, culprit = Rank(out_dir, when="inside", rank=0, **group), Rank(out_dir, rank=1, **group)
    wait_until(lambda: webhook.posts)
    (during,) = findings(out_dir)
    victim.closing_secs = closing_secs
    victim.go_on(TimeoutError("timed out"))
    result = smhook.check(out_dir)
    culprit.go_on()
    (after,) = result.findings
    assert (during.rule, during.severity) == ("stalled_training_rule", "warning")
    assert (after.rule, after.severity) == ("job_failed", "error")
    assert {(x.worker, x.step) for x in (during, after)} == {("worker_1", 7)}
    assert webhook.titles == ["stalled training rule", "job failed"]
    for text in (during.message, after.message, *(x["message"] for x in webhook.posts)):
        assert "No training step has ended since step 6" in text
        assert "The others wait for worker_1. worker_1 is in " in text
        assert "never began step 7. worker_0 waits in read_shard" in text
    assert "worker_0 raised TimeoutError: timed out" in after.message
    assert "stalled_training_rule" not in result.passed


def test_a_stall_that_ends_leaves_nothing(out_dir):
    ranks = [Rank(out_dir, rank=x, world_size=2, rules=HASTY) for x in range(2)]
    stored(out_dir, 2)
    told, results = [], []
    options = {"follow": True, "on_finding": told.append}
    follower = threading.Thread(
        target=lambda: results.append(smhook.check(out_dir, HASTY, **options))
    )
    follower.start()
    wait_until(lambda: any(x.severity == "warning" for x in told))
    for rank in ranks:
        rank.go_on()
    follower.join(60)
    assert results[0].findings == findings(out_dir) == []
    assert "stalled_training_rule" in results[0].passed
    assert [*Path(out_dir).glob("stalls/*/*"), *Path(out_dir).glob("*/*worker_1*")] == []


@pytest.mark.long
def test_a_stack_on_s3_is_read_and_removed(s3_run):
    rank = Rank(s3_run)
    stored(s3_run)
    wait_until(lambda: any("never began step 7" in x.message for x in findings(s3_run)))
    rank.go_on()
    assert stored(s3_run, 0) == findings(s3_run) == []


def test_a_failure_in_the_step_after_a_pause_is_no_hang(out_dir):
    rank = Rank(out_dir)
    stored(out_dir)
    rank.go_on(TimeoutError("another fault"))
    (finding,) = findings(out_dir)
    assert finding.message.endswith(". TimeoutError: another fault")


def test_a_store_that_refuses_to_delete_keeps_no_stack(out_dir, monkeypatch):
    def refuse(self, paths):
        if list(paths):
            raise PermissionError

    monkeypatch.setattr(LocalStore, "delete", refuse)
    rank = Rank(out_dir)
    stored(out_dir)
    rank.go_on()
    assert stored(out_dir, 0) == findings(out_dir) == []


def test_a_stack_has_no_values_and_no_secrets(out_dir, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "a-long-made-up-token")
    names = {}
    source = "def fetch(gate):\n    read_shard(gate)"
    exec(compile(source, "/mnt/a-long-made-up-token/data.py", "exec"), globals(), names)
    rank = Rank(out_dir, names["fetch"])
    (stall,) = stored(out_dir)
    text = next(Path(out_dir).glob("stalls/*/0.json")).read_text()
    rank.go_on()
    assert ("/mnt/***/data.py", 2, "fetch", True) in stall.stack
    assert stall.line[1:3] == (read_shard.__code__.co_firstlineno + 2, "read_shard")
    assert "MainThread" in dict(stall.threads)
    assert "made-up-token" not in text and "not-to-be-stored" not in text


@pytest.mark.parametrize(
    ("job", "has_prompt", "expected"),
    [
        ({}, False, ["warning"]),
        ({"block": save_checkpoint}, False, ["info"]),
        ({"when": "after"}, False, ["info"]),
        ({"block": at_a_breakpoint}, False, []),
        ({}, True, []),
    ],
    ids=["hang", "checkpoint", "done training", "debugger", "notebook"],
)
def test_only_a_hang_is_a_warning(out_dir, monkeypatch, job, has_prompt, expected):
    if has_prompt:
        monkeypatch.setattr(sys, "ps1", "In: ", raising=False)
    rank = Rank(out_dir, **job)
    (stall,) = stored(out_dir)
    time.sleep(1.5 * max(stall.stored_after, stall.longest))
    found = findings(out_dir)
    rank.go_on()
    assert [x.severity for x in found] == expected


def test_ranks_that_compute_inside_a_step_wait_for_nobody(out_dir, monkeypatch):
    monkeypatch.setattr(stacks.Effort, "was_busy", lambda self: True)
    ranks = [Rank(out_dir, when="inside", rank=x, world_size=2) for x in range(2)]
    stalls = stored(out_dir, 2)
    for rank in ranks:
        rank.go_on()
    assert [(x.waits, x.activity) for x in stalls] == [(False, "busy")] * 2


def test_work_is_told_from_waiting(monkeypatch):
    monkeypatch.undo()
    counts = {1: (5.0, 1e6)}
    monkeypatch.setattr(stacks, "_counts", lambda: dict(counts))
    effort = stacks.Effort()
    for change, is_busy in [({}, False), ({2: (9.0, 0)}, True), ({1: (5.0, 1e9)}, True)]:
        counts |= change
        assert effort.was_busy() == is_busy


def test_a_nan_in_the_last_step_is_sent_during_the_hang_and_once(out_dir, webhook):
    rank = Rank(out_dir, last_loss=float("nan"), notify=webhook.url)
    wait_until(lambda: webhook.posts)
    assert "exploding_tensor at TRAIN step 6" in webhook.posts[0]["message"]
    rank.go_on()
    assert webhook.titles == ["exploding tensor"]


def test_a_damaged_stack_is_passed_over_and_overwrite_removes_it(out_dir):
    rank = Rank(out_dir)
    stored(out_dir)
    damaged = Path(out_dir, "stalls/000-000000/1.json")
    damaged.write_text('{"rank": "one"}')
    assert [x.rank for x in stored(out_dir)] == [0]
    rank.go_on()
    Rank(out_dir, when="never", overwrite=True).go_on()
    assert not damaged.exists()
