"""What a trial shows where `health` ran beside a selection."""

import numpy as np
import pytest

import smhook
from smhook import ReductionConfig, SaveConfig, modes
from smhook.exceptions import NoMoreData, StepUnavailable, TensorUnavailableForStep
from smhook.rules import Rule, invoke_rule
from smhook.testing.reading import as_a_script_reads
from smhook.values.info import Kind
from tests.helpers import record

GRADIENTS = {"include_collections": ["gradients"], "save_config": SaveConfig(save_interval=5)}


def train(folder, scale=1.0, **arguments):
    """30 training steps, with an evaluation step after each tenth."""
    with smhook.BaseHook(folder, strict=True, **arguments) as hook:
        recorder = hook.recorder
        gradient = recorder.declare("gradient/w", Kind.GRADIENT)
        for step in range(30):
            weight = np.linspace(0.1, 1, 4096, dtype=np.float32) * step
            record(hook, {"w": weight * (scale if step == 3 else 1), "loss": 1 / (step + 1)})
            recorder.step.capture([gradient], [-weight])
            if step == 7:
                hook.flush()  # so that the step has two records
                hook.save_scalar("late", 1)
            if step % 10 == 9:
                record(hook, {"loss": 2.0}, modes.EVAL)
    return smhook.create_trial(folder)


@pytest.mark.parametrize(
    "arguments",
    [
        GRADIENTS,
        GRADIENTS | {"reduction_config": ReductionConfig(["sum", "max"])},
        GRADIENTS | {"reduction_config": ReductionConfig(["sum"], save_raw_tensor=True)},
        GRADIENTS | {"reduction_config": ReductionConfig(save_shape=True)},
        GRADIENTS | {"save_config": SaveConfig(save_interval=5, start_step=5)},
        {"include_regex": ["^w"]},
        {"save_all": True, "save_config": SaveConfig(save_interval=4), "queue_bytes": 20_000},
    ],
)
def test_a_selection_reads_back_as_it_does_without_health(tmp_path, arguments):
    trial, bare = (
        train(tmp_path / "a", **arguments),
        train(tmp_path / "b", health=False, **arguments),
    )
    assert as_a_script_reads(trial) == as_a_script_reads(bare)
    assert trial.has_tensor("w") == bare.has_tensor("w")


def test_with_health_lists_what_naming_it_would(tmp_path):
    trial = train(tmp_path / "a", **GRADIENTS)
    named = train(tmp_path / "b", **GRADIENTS | {"include_collections": ["health", "gradients"]})
    assert as_a_script_reads(trial.with_health()) == as_a_script_reads(named)
    assert named.tensor("gradient/w").steps(modes.TRAIN) == [*range(10), 10, 15, 20, 25]
    assert trial.tensor("gradient/w").steps(modes.TRAIN) == [0, 5, 10, 15, 20, 25]


def test_what_reads_in_bulk_sees_everything(tmp_path):
    trial = train(tmp_path / "a", **GRADIENTS)
    assert len(list(trial.iter_steps())) == len(list(trial.follow())) == 33
    assert trial.tensor("loss").series(mode=modes.TRAIN).steps.tolist() == list(range(30))
    assert trial.tensor("w").series("l2", modes.TRAIN).steps.tolist() == [*range(10), 25]
    assert trial.global_step(modes.TRAIN, 11) == 12
    found = smhook.diff(trial, train(tmp_path / "b", scale=2, **GRADIENTS)).differences
    assert [(x.step, x.tensor) for x in found] == [(3, "w")]


def test_a_step_can_be_cut_down_to_what_was_asked_for(out_dir):
    steps = [step.as_asked() for step in train(out_dir, **GRADIENTS).iter_steps(modes.TRAIN)]
    assert [step.mode_step for step in steps if step.specs] == [0, 5, 7, 10, 15, 20, 25]
    assert (sorted(steps[5].specs), steps[5].blocks) == (["gradient/w", "loss"], [])


def test_errors_say_where_health_is(out_dir):
    trial = train(out_dir, **GRADIENTS)
    with pytest.raises(StepUnavailable, match=r"nearest is 5\. trial\.with_health"):
        trial.tensor("loss").value(4)
    with pytest.raises(TensorUnavailableForStep, match="with_health"):
        trial.tensor("w").reduction_value(5, "l2")
    with pytest.raises(TensorUnavailableForStep, match=r"include_collections=\['weights'\]"):
        trial.tensor("w").values()


def test_invoke_rule_is_given_the_selected_steps(out_dir):
    seen = []

    class Listening(Rule):
        def invoke_at_step(self, step):
            seen.append(step)

    trial = train(out_dir, **GRADIENTS)
    with pytest.raises(NoMoreData):
        invoke_rule(Listening(trial))
    assert seen == trial.steps() == [0, 5, 7, 10, 11, 16, 22, 27]


def test_a_live_trial_keeps_to_the_selection(out_dir):
    with smhook.BaseHook(out_dir, **GRADIENTS) as hook:
        trials = []
        for step in range(7):
            record(hook, {"loss": 1.0})
            assert hook.flush()
            trials = trials or [first := smhook.create_trial(out_dir), first.with_health()]
            assert [x.steps() for x in trials] == [[0, 5][: 1 + step // 5], list(range(step + 1))]


def test_evicted_tensors_are_not_listed_for_their_health_statistics(out_dir):
    with smhook.BaseHook(out_dir, max_bytes=3_000_000, **GRADIENTS) as hook:
        for _ in range(40):
            record(hook, {"g": np.ones(250_000, np.float32)}, kind=Kind.GRADIENT)
            hook.flush()
    tensor = smhook.create_trial(out_dir).tensor("g")
    assert tensor.steps() == list(tensor.values())
    assert 0 not in tensor.steps() and 35 in tensor.steps()
