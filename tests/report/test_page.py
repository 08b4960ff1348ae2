"""What a report says and holds, without a browser."""

import base64
import os
import signal

import numpy as np
import pytest

import smhook
from smhook.report import overview
from smhook.report.page import Page, render
from smhook.report.watched import Watched
from tests.helpers import record, run_python, saving_all
from tests.report.runs import commit, declare, falling, step, with_losses, zero_some_bytes

EVAL = smhook.modes.EVAL


def parts_of(*paths):
    runs = [Watched(smhook.create_trial(path)) for path in paths]
    for run in runs:
        run.look()
    return Page(runs).parts()


def unpack(text):
    return np.frombuffer(base64.b64decode(text), "<f4")


def first_card(parts):
    return parts["findings"].split('class="card ')[1]


@pytest.mark.parametrize(
    ("end", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        (f"os.kill(os.getpid(), {signal.SIGKILL:d})", "was killed"),
        (f"os.kill(os.getpid(), {signal.SIGTERM:d}); time.sleep(60)", "SIGTERM"),
    ],
)
def test_a_job_that_did_not_finish_says_so_first_and_in_red(out_dir, end, said):
    script = f"""
        import os, sys, time, smhook
        with smhook.BaseHook(sys.argv[1]) as hook:
            for number in range(30):
                with hook.step():
                    hook.record_loss(1 / (number + 1))
            hook.flush()
            {end}
    """
    assert run_python(script, out_dir).returncode != 0
    parts = parts_of(out_dir)
    assert first_card(parts).startswith("finding error") and said in first_card(parts)
    assert "healthy" not in parts["findings"]


def test_a_killed_run_of_smdebug_is_not_green():
    parts = parts_of(os.path.join(os.path.dirname(__file__), "../smdebug_runs/torch_killed/run"))
    assert first_card(parts).startswith("alarm error")
    assert "no record of its end" in first_card(parts)


@pytest.mark.parametrize("stream", ["steps", "tensors"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_damage_comes_first_and_the_rest_is_drawn(out_dir, stream, share):
    with saving_all(out_dir, rules=False) as hook:
        for loss in falling(80):
            record(hook, {"loss": loss, "weight": np.arange(50.0)})
    zero_some_bytes(out_dir, stream, share)
    parts = parts_of(out_dir)
    assert first_card(parts).startswith("alarm error") and ".tfrecord" in first_card(parts)
    assert "healthy" not in parts["findings"]
    assert len(parts["curves"][0][0]["steps"]) == 80
    assert (unpack(parts["histories"][0][0]["tensors"]["weight"]) == 49).sum() > 60


@pytest.mark.parametrize("every", [1, 7])
def test_an_evaluation_is_one_point_at_its_training_step(out_dir, every):
    """Also where the steps around it were not saved."""
    with saving_all(out_dir, every, rules=False, health=False) as hook:
        for number in range(30):
            record(hook, {"loss": 1.0, "weight": np.ones(2)})
            for batch in range(14 * (number % 10 == 9)):
                weight = np.full(2, np.nan if number == 29 else 5.0)
                record(hook, {"loss": number + 2.0 * (batch >= 7), "weight": weight}, EVAL)
    parts = parts_of(out_dir)
    training, evaluation = parts["curves"][0]
    assert training["steps"] == list(range(0, 30, every))
    assert (evaluation["steps"], unpack(evaluation["values"]).tolist()) == (
        [9, 19, 29],
        [10, 20, 30],
    )
    history = parts["histories"][0][1]
    assert (history["mode"], history["steps"]) == ("EVAL", [9, 19, 29])
    np.testing.assert_array_equal(unpack(history["tensors"]["weight"])[:3], [5, 5, np.nan])


def test_runs_of_one_name_are_told_apart_briefly():
    assert overview.short_names(["/x/a/run", "s3://x/b/run"]) == ["a/run", "b/run"]
    assert overview.short_names(["/x/a", "/x/a"]) == ["a", "a"]


def test_a_large_sweep_plots_its_worst_and_best_and_counts_the_rest(out_dir):
    for number in range(14):
        with_losses(out_dir, [1.0, np.nan if number == 5 else 1 / (number + 2)])
    parts = parts_of(out_dir)
    assert parts["label"] == [f"training {number}" for number in range(2, 14)]
    assert "leave out 2 of these trainings" in parts["findings"]
    assert [len(marks) for marks in parts["marks"]] == [0] * 3 + [1] + [0] * 8


def test_5000_tensors_fit_in_15_megabytes(out_dir):
    layers = [f"model.encoder.layers.{n}.self_attention.query_projection" for n in range(1250)]
    with_losses(out_dir, falling(700), layers)
    assert len(render([smhook.create_trial(out_dir)]).encode()) < 15_000_000


def test_a_growing_run_gives_the_page_that_a_fresh_look_gives(out_dir, monkeypatch):
    monkeypatch.setattr("smhook.report.plots._MOST_BUCKETS", 8)
    with smhook.BaseHook(out_dir, rules=False) as hook:
        every_25 = smhook.SaveConfig(save_interval=25, save_steps=range(10))
        hook.get_collection("health").save_config = every_25
        entries, run = declare(hook, ["a", "b"]), None
        for number, loss in enumerate(falling(226)):
            step(hook, loss, entries, scale=1 + number % 7)
            step(hook, loss, entries, scale=number, mode=EVAL)
            if number % 25 == 0:
                commit(hook)
                if run is None:
                    run = Watched(smhook.create_trial(out_dir), is_live=True)
                    page = Page([run])
                run.look()
                grown = page.parts()
        fresh = parts_of(out_dir)
    assert len(grown["histories"][0][0]["steps"]) == 5
    assert [grown[key] for key in ("histories", "maps")] == [fresh["histories"], fresh["maps"]]
