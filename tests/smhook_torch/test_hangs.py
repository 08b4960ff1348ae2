"""Real ranks that stand still, on gloo."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

import smhook
from smhook.reader.stalls import Frame
from smhook_torch import _private, vitals
from smhook_torch.models.model import Model
from tests.jobs import ROOT, wait_until


@contextlib.contextmanager
def ranks(out_dir, size, fault, notify="", **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    env = os.environ | group | {"GLOO_SOCKET_IFNAME": "lo"}
    env |= {"SMHOOK_NOTIFY": notify} if notify else {}
    command = [sys.executable, "-m", "tests.smhook_torch.hanging", out_dir, fault]
    command += [f"{key}={value}" for key, value in options.items()]
    started = [
        subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": str(x)}, stdout=subprocess.PIPE)
        for x in range(size)
    ]
    try:
        assert started[options.get("culprit", 1)].stdout.readline() == b"stands still\n"
        yield started
    finally:
        for each in started:
            each.kill()
            each.communicate()


def serious(out_dir):
    rules = ["stalled_training_rule", "job_failed"]
    return [x for x in smhook.check(out_dir, rules).findings if x.severity != "info"]


@pytest.mark.long
@pytest.mark.parametrize("compiled", [0, 1], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("wrap", "size", "culprit", "phase"), [("ddp", 3, 0, "backward"), ("fsdp", 2, 1, "forward")]
)
def test_the_awaited_rank_is_named_during_and_after(
    out_dir,
    webhook,
    wrap,
    size,
    culprit,
    phase,
    compiled,
):
    options = {"wrap": wrap, "culprit": culprit, "compiled": compiled, "timeout": 30}
    with ranks(out_dir, size, "read_shard", webhook.url, **options) as started:
        wait_until(lambda: serious(out_dir))
        (during,) = serious(out_dir)
        others = [x for rank, x in enumerate(started) if rank != culprit]
        assert all(x.wait(120) for x in others)
        started[culprit].kill()
        (after,) = serious(out_dir)
    assert (during.rule, after.rule) == ("stalled_training_rule", "job_failed")
    assert webhook.titles == ["stalled training rule", "job failed"]
    for text in (during.message, after.message, *(x["message"] for x in webhook.posts)):
        assert f"The others wait for worker_{culprit}. worker_{culprit} is in read_shard (" in text
        assert "hanging.py:19), and never began step 12" in text
        assert f" in the {phase} pass, in main (" in text
    assert {(x.worker, x.step) for x in (during, after)} == {(f"worker_{culprit}", 12)}


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "said"),
    [("uneven", "past the training loop, after 12 steps"), ("frozen", "No stack came from")],
)
def test_a_rank_that_has_left_or_is_frozen_is_named(out_dir, fault, said):
    with ranks(out_dir, 2, fault, timeout=30):
        wait_until(lambda: serious(out_dir))
        (finding,) = serious(out_dir)
    assert (finding.rule, finding.worker) == ("stalled_training_rule", "worker_1")
    assert said in finding.message


@pytest.mark.long
@pytest.mark.parametrize("work", ["save_checkpoint", "score"])
def test_long_work_on_one_rank_is_no_hang(out_dir, webhook, work):
    was_stored = False
    with ranks(out_dir, 2, work, webhook.url, culprit=0, seconds=18, timeout=30) as started:
        while any(x.poll() is None for x in started):
            assert serious(out_dir) == []
            was_stored |= len(list(Path(out_dir).glob("stalls/*/*.json"))) == 2
            time.sleep(1)
        assert [x.wait() for x in started] == [0, 0]
    assert was_stored and smhook.check(out_dir).findings == webhook.posts == []
    assert not list(Path(out_dir).glob("stalls/*/*")) + list(Path(out_dir).glob("*/*worker_1*"))


@pytest.mark.long
@pytest.mark.parametrize(("wrap", "culprit", "compiled"), [("ddp", 0, 1), ("fsdp", 1, 1)])
def test_the_killed_rank_is_named_with_the_trend(out_dir, wrap, culprit, compiled):
    with ranks(
        out_dir, 2, "leak", wrap=wrap, culprit=culprit, compiled=compiled, step=90, timeout=120
    ) as started:
        assert all(x.wait(120) for x in started)
    (finding,) = serious(out_dir)
    assert (finding.rule, finding.worker) == ("job_failed", f"worker_{culprit}")
    rate = re.search(r"memory had grown by ([\d.]+) MB a step.* killer", finding.message)[1]
    assert float(rate) == pytest.approx(4, rel=0.2)


def test_of_nccl_only_the_counts_are_read(monkeypatch):
    """Its entries are listed by querying the device, which would break a graph's capture."""
    asked = []

    def dump(with_entries):
        asked.append(with_entries)
        counts = b'{"last_enqueued_collective": "46", "last_completed_collective": "45"}'
        return b'{"pg_status": {"0": %b}}' % counts

    found = vitals.TorchVitals([])
    monkeypatch.setattr(found, "_is_in_group", True)
    monkeypatch.setattr(_private, "flight_recorders", lambda: (None, dump))
    where = found.locate([Frame("train.py", 7, "main", True)])
    assert (where.waits, asked) == (True, [False])
    assert where.collectives == ("group 0 has begun 46 collectives and finished 45",)


def test_an_accelerators_memory_comes_from_its_allocator(monkeypatch):
    model = Model(torch.nn.Linear(2, 2), "net")
    weight = types.SimpleNamespace(device=torch.device("cuda", 1))
    monkeypatch.setattr(model.module, "parameters", lambda: [weight])
    properties = {weight.device: types.SimpleNamespace(total_memory=1000)}
    counters = {weight.device: {"allocated_bytes": {"all": {"current": 300, "peak": 700}}}}
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.get)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", counters.get)
    assert vitals.TorchVitals([model]).device_memory() == (300, 300)
