"""Rounds that are recorded together must be stored, counted and judged like any other."""

import threading

import pytest
from xgboost.callback import EarlyStopping, TrainingCallback

import smhook
import smhook_xgb
from smhook.adapter.boosting import passing
from smhook.capture.recorder import Recorder
from smhook.rules import Rule
from tests.smhook_xgb.data import BINARY, cancer, curve, train


@pytest.fixture(autouse=True)
def on_any_machine(monkeypatch):
    monkeypatch.setattr(passing, "_MOST_SECS", 1000.0)


class At(TrainingCallback):
    """Acts before or after one round."""

    def __init__(self, number, before=lambda: None, after=lambda: None):
        self.number, self.before, self.after = number, before, after

    def before_iteration(self, model, epoch, evals_log):
        if epoch == self.number:
            self.before()

    def after_iteration(self, model, epoch, evals_log):
        if epoch == self.number:
            self.after()


def assert_has_all_scores(out_dir, history):
    trial = smhook.create_trial(out_dir)
    for name, scores in history.items():
        assert curve(trial, f"{name}-logloss") == dict(enumerate(scores["logloss"]))
    return trial


def test_only_looks_take_the_usual_way_and_the_rules_see_every_round(out_dir, monkeypatch):
    begun, judged, history, begin = [], [], {}, Recorder.begin_step

    class Counts(Rule):
        def observe(self, step):
            judged.extend(step.mode_step for name in step.scalars if name == "train-logloss")

    def begin_step(*arguments):
        begun.append((step := begin(*arguments)).mode_step)
        return step

    monkeypatch.setattr(Recorder, "begin_step", begin_step)
    hook = smhook_xgb.Hook(out_dir, strict=True, rules=[Counts])
    train(BINARY, cancer(), 120, hook, evals_result=history)
    assert begun == [*range(22), 25, 50, 100]
    assert judged == list(range(120))
    assert_has_all_scores(out_dir, history)


def test_other_callbacks_meet_the_round_that_they_are_in(out_dir):
    hook, history, seen = smhook_xgb.Hook(out_dir, strict=True), {}, []

    def read():
        assert hook.flush()
        seen.append(smhook.create_trial(out_dir).steps()[-1])

    def read_elsewhere():
        thread = threading.Thread(target=read)
        thread.start()
        thread.join()

    others = [
        At(30, before=lambda: hook.save_scalar("early", 1)),
        At(35, after=lambda: hook.save_scalar("late", 1)),
        At(40, after=read),
        At(45, before=read_elsewhere),
        At(55, after=lambda: seen.append(hook.recorder.position.global_step)),
        At(62, after=lambda: hook.add_collection("trees")),
    ]
    train(BINARY, cancer(), 75, hook, *others, evals_result=history)
    trial = assert_has_all_scores(out_dir, history)
    assert seen == [40, 44, 56]
    assert [trial.tensor(f"scalar/{x}").steps() for x in ("early", "late")] == [[30], [35]]
    assert trial.tensor("trees/Node").steps() == [70]


@pytest.mark.parametrize("order", [1, -1])
def test_early_stopping_keeps_the_last_round(out_dir, order):
    callbacks, history = [smhook_xgb.Hook(out_dir, strict=True), EarlyStopping(rounds=30)], {}
    booster = train(BINARY, cancer(), 99, *callbacks[::order], evals_result=history)
    assert 30 < booster.num_boosted_rounds() < 99
    trial = assert_has_all_scores(out_dir, history)
    assert trial.tensor("probe/trees/depth").steps()[-1] == booster.num_boosted_rounds() - 1


def test_a_fit_that_raises_keeps_its_rounds_and_names_the_one_that_failed(out_dir):
    with pytest.raises(ZeroDivisionError), smhook_xgb.Hook(out_dir, strict=True) as hook:
        train(BINARY, cancer(), 60, hook, At(40, before=lambda: 1 / 0))
    assert smhook.create_trial(out_dir).steps() == list(range(40))
    (failure,) = [x for x in smhook.check(out_dir).findings if x.rule == "job_failed"]
    assert failure.step == 40
