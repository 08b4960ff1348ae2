"""What `flush` promises on a disk: synced, still there, and true after an interrupt."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

import smhook
from smhook.exceptions import ConfigError
from smhook.writer.destination import Destination
from smhook.writer.segments import SegmentWriter
from tests.helpers import saving_all
from tests.jobs import assert_holds, train, wait_until


@pytest.fixture
def syncs(monkeypatch):
    """The inode and size of all that is synced, and the thread that does it."""
    calls, fsync = [], os.fsync

    def watched(descriptor):
        found = os.fstat(descriptor)
        fsync(descriptor)
        calls.append((found.st_ino, found.st_size, threading.current_thread()))

    monkeypatch.setattr(os, "fsync", watched)
    return calls


def is_synced(out_dir, syncs):
    """Every segment at its present size, run.json, and each folder on the way to them."""
    files = [*Path(out_dir).rglob("*.tfrecord"), Path(out_dir, "run.json")]
    folders = {folder.stat().st_ino for file in files for folder in file.parents[:4]}
    sizes = {(file.stat().st_ino, file.stat().st_size) for file in files}
    return len(files) == 3 and sizes <= {x[:2] for x in syncs} and folders <= {x[0] for x in syncs}


def fail(number):
    def failing(*arguments):
        raise OSError(number, os.strerror(number))

    return failing


def test_flush_syncs_files_and_folders_once_and_off_the_training_thread(out_dir, syncs):
    hook = saving_all(out_dir, flush_secs=600)
    syncs.clear()
    train(hook, 50)
    assert hook.flush() and is_synced(out_dir, syncs)
    assert threading.current_thread() not in {thread for *_, thread in syncs}
    syncs.clear()
    train(hook, 50)
    assert hook.flush() and hook.flush()
    assert len(syncs) == 2


def test_steps_are_synced_without_being_asked_for(out_dir, syncs):
    train(saving_all(out_dir, flush_secs=0.2), 3)
    wait_until(lambda: smhook.create_trial(out_dir).steps() == [0, 1, 2])
    wait_until(lambda: is_synced(out_dir, syncs))


def test_a_failed_sync_is_not_forgotten_when_the_next_succeeds(out_dir, monkeypatch, caplog):
    hook = saving_all(out_dir)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail(errno.EIO))
        train(hook, 1)
        assert not hook.flush()
    train(hook, 1)
    assert not hook.flush() and os.strerror(errno.EIO) in caplog.text


def test_a_file_system_without_fsync_still_records(out_dir, monkeypatch):
    monkeypatch.setattr(os, "fsync", fail(errno.EINVAL))
    hook = saving_all(out_dir)
    train(hook, 2)
    assert hook.flush()
    assert_holds(out_dir, 2)


def segment(run, stream):
    return next(Path(run, stream).rglob("*.tfrecord"))


def swap_for_a_copy(run):
    os.rename(run, f"{run}-old")
    shutil.copytree(f"{run}-old", run)


HARM = {
    "folder deleted": shutil.rmtree,
    "folder replaced": swap_for_a_copy,
    "steps deleted": lambda run: segment(run, "steps").unlink(),
    "tensors deleted": lambda run: segment(run, "tensors").unlink(),
    "steps emptied": lambda run: segment(run, "steps").write_bytes(b""),
}


@pytest.mark.parametrize("harm", HARM)
def test_flush_says_when_the_runs_files_are_gone(out_dir, caplog, harm):
    hook = saving_all(out_dir)
    train(hook, 20)
    assert hook.flush()
    HARM[harm](out_dir)
    train(hook, 20)
    assert not hook.flush()
    hook.close()
    assert caplog.text.count("keeping what was written failed") == 1
    assert f"{out_dir} is incomplete" in caplog.text


def test_a_deleted_folder_is_noticed_without_a_flush(out_dir, caplog):
    hook = saving_all(out_dir, flush_secs=0.2)
    train(hook, 1)
    assert hook.flush()
    shutil.rmtree(out_dir)
    train(hook, 1)
    wait_until(lambda: "was removed" in caplog.text)


@pytest.mark.parametrize("refused", ["rename", "append"])
def test_a_mounted_bucket_is_refused_at_the_start(tmp_path, monkeypatch, refused):
    if refused == "rename":
        monkeypatch.setattr(os, "replace", fail(errno.ENOSYS))
    else:  # Mountpoint completes the upload at fsync, and takes no write after it
        reading = os.open(os.devnull, os.O_RDONLY)
        monkeypatch.setattr(os, "fsync", lambda file: (os.dup2(reading, file), os.close(reading)))
    with pytest.raises(ConfigError, match=r"mounted bucket.*s3://"):
        smhook.BaseHook(tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


ENDING = {"outcome": "finished", "detail": None}


def writer_of(hook):
    hook.recorder.commit_finished()
    return hook._attempt._writer


@pytest.mark.parametrize("wait", [1, 2])
def test_close_can_be_interrupted_in_a_wait_and_called_again(any_run, monkeypatch, wait):
    hook, may_write, write = saving_all(any_run), threading.Event(), SegmentWriter.write
    monkeypatch.setattr(SegmentWriter, "write", lambda *x: may_write.wait(60) and write(*x))
    train(hook, 10)
    writer = writer_of(hook)
    run_and_wait, waits = writer._run_and_wait, []

    def interrupted(work, timeout):
        waits.append(run_and_wait(work, 0))
        if len(waits) == wait:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "_run_and_wait", interrupted)
        writer.close(ENDING, None)
    assert not writer.flush(0.05)
    may_write.set()
    assert writer.flush(None)
    assert_holds(any_run, 10)
    writer.close(ENDING, None)
    assert (assert_holds(any_run, 10).status, writer.losses) == ("finished", "")
    assert writer.flush(None)


def test_a_step_after_an_interrupted_close_is_not_called_stored(out_dir, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    hook = saving_all(out_dir)
    train(hook, 1)
    writer = writer_of(hook)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Destination, "finish", interrupt)
        writer.close(ENDING, None)
    train(hook, 1)
    assert not writer_of(hook).flush(None) and writer.losses
