"""Spools that jobs left behind, sent by a restart or by `smhook sync`."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

import smhook
from smhook.cli import build_app
from smhook.config.settings import Settings
from smhook.storage import open_store
from smhook.writer.leftovers import send_leftovers
from smhook.writer.spool import Spool
from tests.helpers import saving_all
from tests.jobs import assert_holds, train, wait_until
from tests.s3.proxy import refusal

HOLDER = """
import sys
from smhook.writer.spool import Spool
if sys.argv[1] == "job":
    spool = Spool.create(None, sys.argv[2])
    spool.files.put("files/x", b"1")
else:
    (spool,) = Spool.find(None)
    assert spool.claim() is None
print(flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def restart(s3_run):
    settings = smhook.BaseHook(s3_run, dry_run=True).recorder.settings
    return lambda: send_leftovers(open_store(s3_run), settings)


@pytest.fixture
def left(s3_run, s3_proxy, spool_dir, monkeypatch):
    """The spool of a job that stored two steps, and ended in an outage with three more."""
    with monkeypatch.context() as patch, saving_all(s3_run) as hook:
        train(hook, 2)
        assert hook.flush()
        s3_proxy.fault = "reset"
        train(hook, 3)
        while not list(spool_dir.glob("*/files/steps/*/*")):
            assert not hook.flush(0.05)
        patch.setattr("smhook.writer.upload.SpooledDestination._stall_secs", 0.1)
    s3_proxy.fault, s3_proxy.requests = None, []
    (spool,) = Spool.find(None)
    return spool


def holding(role, run):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", HOLDER, role, run], **pipes)
    assert process.stdout.readline()
    return process


def test_ranks_that_restart_together_send_each_file_once(left, restart, s3_run, s3_proxy):
    files = len(left.unsent())
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: restart() and smhook.create_trial(s3_run).steps(), range(4))
    assert list(seen) == [list(range(5))] * 4
    assert sum(request.method == "PUT" for request in s3_proxy.requests) == files
    assert assert_holds(s3_run, 5).status == "finished" and not os.path.exists(left.path)


def test_a_rank_waits_for_another_that_is_sending_and_takes_over(left, restart, s3_run):
    with holding("sender", s3_run) as sender, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(restart)
        assert json.loads(sync(left.path).stdout)["spools"][0]["in_use"]
        assert not sending.done()
        sender.kill()
        assert sending.result()
    assert_holds(s3_run, 5)


def test_a_jobs_spool_is_sent_only_once_it_is_dead(restart, s3_run):
    own = Spool.create(None, s3_run)
    own.files.put("files/own", b"1")
    with holding("job", s3_run) as job:
        assert restart() and open_store(s3_run).sizes("") == {}
        job.kill()
    assert restart() and open_store(s3_run).sizes("") == {"files/x": 1}
    own.remove()


def test_other_runs_and_other_users_spools_stay(left, restart, s3_run, spool_dir, monkeypatch):
    other = Spool.create(None, f"{s3_run}-other")
    other.leave()
    (spool_dir / "smhook-spool-damaged").mkdir()
    (spool_dir / "smhook-spool-damaged/spool.json").write_text("{")
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: os.stat(left.path).st_uid + 1)
        assert restart() and left.unsent()
    assert restart() and (left.exists, other.exists) == (False, True)


def test_an_outage_leaves_the_spool_and_a_silence_ends_the_wait(
    left, restart, s3_run, s3_proxy, caplog, monkeypatch
):
    caplog.clear()
    s3_proxy.fault = refusal(403, "AccessDenied")
    assert not restart() and left.sync_command in caplog.text
    monkeypatch.setattr(Settings, "stall_secs", 0.2)
    s3_proxy.fault = "hang"
    assert not restart() and "still being sent" in caplog.text
    s3_proxy.fault = None
    wait_until(lambda: not left.exists)
    assert_holds(s3_run, 5)


def test_the_end_of_a_deleted_run_is_not_sent_into_a_new_one(left, restart, s3_run, caplog):
    store = open_store(s3_run)
    store.delete(store.sizes(""))
    assert not restart() and "no longer has the attempt" in caplog.text
    assert store.sizes("") == {} and left.unsent()


def sync(*arguments):
    return CliRunner().invoke(build_app(["sync"]), ["sync", "--json", *arguments])


def test_sync_counts_what_it_sent_and_what_it_left(left, s3_proxy, tmp_path):
    sizes = left.unsent()
    tensors = [size for path, size in sizes.items() if path.startswith("tensors/")]
    s3_proxy.fail([refusal(403, "AccessDenied")], lambda m, x: m == "PUT" and "/steps/" in x)
    failed = sync()
    (said,) = json.loads(failed.stdout)["spools"]
    assert failed.exit_code and "AccessDenied" in said["error"]
    assert (said["files"], said["bytes"]) == (len(tensors), sum(tensors))
    assert said["bytes_left"] == sum(sizes.values()) - sum(tensors)
    (then,) = json.loads(sync(str(shutil.move(left.path, tmp_path / "moved"))).stdout)["spools"]
    assert (then["bytes"], then["files_left"], then["error"]) == (said["bytes_left"], 0, None)
