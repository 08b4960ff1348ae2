import threading
import time

import numpy as np
import pytest

import smhook
from smhook.config import files
from smhook.job import config_watch
from smhook.values.info import Kind
from tests.helpers import notices

KINDS = {"w": Kind.WEIGHT, "g": Kind.GRADIENT, "a_output_0": Kind.OUTPUT, "b_output_0": Kind.OUTPUT}
WEIGHTS = 'save_interval = 1\ninclude_collections = ["weights"]\n'


class Job:
    def __init__(self, folder, text, **arguments):
        self.path = folder / "smhook.toml"
        self.path.write_text(text)
        self.hook = smhook.BaseHook(
            config_file=self.path, **{"out_dir": folder / "run"} | arguments
        )

    def train(self, steps):
        recorder = self.hook.recorder
        entries = [recorder.declare(name, kind) for name, kind in KINDS.items()]
        for _ in range(steps):
            recorder.begin_step(smhook.modes.TRAIN).capture(entries, [np.ones(2)] * len(entries))
            recorder.finish_step()

    def edit(self, text):
        """Returns once the watcher has seen the edit. None removes the file."""
        if text is None:
            self.path.unlink()
        else:
            self.path.with_suffix(".new").write_text(text)
            self.path.with_suffix(".new").replace(self.path)
        edits = self.hook.recorder.listeners.find(config_watch.ConfigWatch)._edits
        deadline = time.monotonic() + 60
        while edits.empty():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def finish(self):
        self.hook.close()
        trial = smhook.create_trial(self.hook.out_dir)
        return trial, {name: trial.tensor(name).steps() for name in trial.tensor_names()}


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(config_watch, "POLL_SECS", 0.01)
    monkeypatch.setattr(config_watch, "SETTLE_SECS", 0.01)


def test_health_can_be_turned_off_and_on(tmp_path, quick):
    job = Job(tmp_path, WEIGHTS)
    job.train(2)
    job.edit(WEIGHTS + "health = false")
    job.train(2)
    job.edit(WEIGHTS)
    job.train(2)
    trial, saved = job.finish()
    assert saved == {"w": list(range(6))}
    assert trial.with_health().tensor("g").steps() == [0, 1, 4, 5]
    assert notices(trial) == []


def test_edits_apply_to_the_next_step_and_are_recorded(tmp_path):
    job = Job(tmp_path, WEIGHTS)
    job.train(2)
    job.edit(WEIGHTS + "[collections.gradients]\nsave_interval = 2")
    job.train(4)
    job.edit(WEIGHTS.replace("1", "4"))
    job.train(4)
    trial, saved = job.finish()
    assert saved == {"w": [0, 1, 2, 3, 4, 5, 8], "g": [2, 4]}
    first, second = (note.data for note in trial.notes("settings"))
    assert (first["from_step"], second["from_step"]) == (2, 6)
    assert first["changes"]["include_collections"]["to"] == ["weights", "gradients"]
    assert second["changes"]["save_interval"] == {"from": 1, "to": 4}
    assert notices(trial) == []


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        None,
        "",
        "save_interval = ",
        "save_intervall = 2",
        "save_interval = 2\n[collections.gradeints]",
    ],
)
def test_a_broken_edit_keeps_the_last_good_settings_and_warns_once(tmp_path, quick, broken, strict):
    job = Job(tmp_path, WEIGHTS, strict=strict)
    job.train(1)
    job.edit(broken)
    job.train(3)
    job.edit(WEIGHTS.replace("weights", "gradients"))
    job.train(1)
    trial, saved = job.finish()
    assert saved == {"w": [0, 1, 2, 3], "g": [4]}
    (warning,) = notices(trial)
    assert str(job.path) in warning and "last good settings" in warning


def test_what_the_script_set_outlives_an_edit(tmp_path, quick):
    text = 'save_interval = 1\n[collections.mine]\ninclude_regex = "^w"\n'
    job = Job(tmp_path, text)
    job.hook.get_collection("mine").include("^a_")
    job.train(1)
    job.edit(text.replace("^w", "^b_"))
    job.train(1)
    assert job.finish()[1] == {"w": [0], "a_output_0": [0, 1], "b_output_0": [1]}


def test_an_edit_that_cannot_apply_is_reported(tmp_path, quick):
    job = Job(tmp_path, WEIGHTS, save_config=smhook.SaveConfig(save_interval=1))
    job.train(1)
    job.edit(WEIGHTS.replace("1", "9") + "dry_run = true")
    job.train(1)
    trial, saved = job.finish()
    assert (saved, trial.notes("settings")) == ({"w": [0, 1]}, [])
    overridden, fixed = notices(trial)
    assert "save_interval" in overridden and "an argument" in overridden
    assert "dry_run" in fixed and "cannot change" in fixed


def test_half_a_file_is_never_applied(tmp_path, quick, monkeypatch):
    job = Job(tmp_path, WEIGHTS)
    job.train(1)
    whole = WEIGHTS.replace("1", "2")
    halves = iter([whole[:17].encode()])
    read = files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda path: next(halves, None) or read(path))
    job.edit(whole)
    job.train(2)
    trial, saved = job.finish()
    assert (saved, len(trial.notes("settings"))) == ({"w": [0, 2]}, 1)


def test_steps_do_not_touch_the_file_and_the_thread_ends(tmp_path, monkeypatch):
    job = Job(tmp_path, WEIGHTS)
    job.train(1)
    readers, read = set(), files.read_bytes
    monkeypatch.setattr(
        files, "read_bytes", lambda path: readers.add(threading.current_thread()) or read(path)
    )
    job.edit(WEIGHTS + "save_all = true")
    job.train(50)
    job.finish()
    (reader,) = readers
    reader.join(60)
    assert not reader.is_alive()


def test_an_edit_without_effect_does_not_block_later_ones(tmp_path, quick):
    job = Job(tmp_path, f"out_dir = '{tmp_path / 'run'}'\n{WEIGHTS}", out_dir=None)
    for text in (f"rank = 3\n{WEIGHTS}", WEIGHTS.replace("1", "4")):
        job.train(1)
        job.edit(text)
    job.train(4)
    assert job.finish()[1] == {"w": [0, 1, 4]}
