"""Summaries of a job that writes more at every look."""

import pytest

import smhook
from smhook.profiler import breakdown
from smhook.reader.summary import summarize
from tests.helpers import record, saving_all


@pytest.fixture
def racing(out_dir, monkeypatch):
    with saving_all(out_dir, profile=True) as hook:

        def add_step():
            record(hook, {f"w{hook.recorder.position.global_step}": [1.0, 2.0]})
            hook.recorder.end_step()
            assert hook.flush()

        add_step()
        trial = smhook.create_trial(out_dir)
        refresh = trial.refresh
        monkeypatch.setattr(trial, "refresh", lambda: add_step() or refresh())
        yield trial


def test_its_counts_agree_with_each_other(racing):
    summary = summarize(racing)
    weights = [each for each in summary["tensors"] if each["kind"] == "weight"]
    assert summary["steps"]["TRAIN"]["count"] == len(weights)
    assert summary["incomplete_steps"] == 0


def test_its_profile_can_be_read(racing):
    assert breakdown(racing).steps > 1
