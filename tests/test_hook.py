import copy
import json
import os

import numpy as np
import pytest

import smhook
from smhook import BaseHook, SaveConfig, modes
from smhook.exceptions import ConfigError
from tests.helpers import notices, record, run_python, saving_all


def losses(trial, mode=modes.GLOBAL):
    return {step: float(value) for step, value in trial.tensor("loss").values(mode).items()}


def run_steps(hook, values, mode=modes.TRAIN):
    for value in values:
        with hook.step(mode):
            hook.record_loss(value)


def test_nothing_is_made_before_the_first_step(out_dir):
    hook = BaseHook(out_dir)
    assert not os.path.exists(out_dir)
    run_steps(hook, [1.0])
    assert os.path.exists(out_dir)


def test_steps_count_within_and_across_modes(out_dir):
    with BaseHook(out_dir) as hook:
        run_steps(hook, [0.0, 1.0])
        run_steps(hook, [2.0], modes.EVAL)
        run_steps(hook, [3.0])
        hook.set_mode(modes.PREDICT)
        run_steps(hook, [4.0])
    trial = smhook.create_trial(out_dir)
    assert losses(trial, modes.TRAIN) == {0: 0, 1: 1, 2: 3}
    assert trial.modes() == [modes.TRAIN, modes.EVAL, modes.PREDICT]
    assert trial.mode_modestep(4) == (modes.PREDICT, 0)
    assert trial.global_step(modes.TRAIN, 2) == 3


def test_recorded_losses_add_up_within_a_step(out_dir):
    with BaseHook(out_dir) as hook, hook.step():
        hook.record_loss(0.25)
        hook.record_loss(np.float32(0.5))
    assert losses(smhook.create_trial(out_dir)) == {0: 0.75}


def test_a_value_belongs_to_the_step_just_done_or_else_to_the_first(out_dir):
    with BaseHook(out_dir) as hook:
        early = np.array([1, 2])
        hook.save_tensor("early", early)
        early[:] = 0
        run_steps(hook, [1.0, 2.0])
        hook.save_scalar("after", 5)
        assert hook.flush()
        hook.save_tensor("after_flush", [7.0])
        run_steps(hook, [3.0])
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("early").value(0).tolist() == [1, 2]
    assert trial.tensor_names(step=1) == ["after_flush", "loss", "scalar/after"]
    assert trial.steps() == [0, 1, 2]


def test_save_tensor_follows_a_named_collections_schedule(out_dir):
    with BaseHook(out_dir) as hook:
        hook.get_collection("mine").save_config = SaveConfig(save_interval=2)
        for step in range(4):
            with hook.step():
                hook.save_tensor("scheduled", [step], "mine")
                hook.save_tensor("always", [step])
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("scheduled").steps() == [0, 2]
    assert trial.tensor("always").steps() == [0, 1, 2, 3]


def test_a_bad_scalar_is_reported_and_training_goes_on(out_dir):
    with BaseHook(out_dir) as hook, hook.step():
        hook.save_scalar("many", [1, 2])
        hook.save_scalar("one", 1)
    trial = smhook.create_trial(out_dir)
    assert trial.tensor_names() == ["scalar/one"]
    assert any("scalar/many" in text and "save_tensor" in text for text in notices(trial))


def test_a_finished_step_reaches_the_store_unasked(out_dir):
    hook = BaseHook(out_dir, flush_secs=0.2)
    record(hook, {"loss": 1.0})
    trial = smhook.create_trial(out_dir)
    trial.wait_for_steps([0], timeout=60)
    assert losses(trial) == {0: 1}


def test_flush_leaves_an_unfinished_step_out(out_dir):
    with BaseHook(out_dir) as hook:
        run_steps(hook, [1.0])
        with hook.step():
            hook.record_loss(2.0)
            assert hook.flush()
            assert smhook.create_trial(out_dir).steps() == [0]


def test_dry_run_selects_and_reports_but_makes_nothing(tmp_path, caplog):
    with saving_all(
        tmp_path / "run", every=2, dry_run=True, export_tensorboard=True, health=False
    ) as hook:
        for _ in range(6):
            record(hook, {"w": np.zeros(250_000, np.float32)})
    assert not list(tmp_path.iterdir())
    assert "1 tensors at 3 steps would be saved, about 3.0 MB" in caplog.text
    assert "an hour" in caplog.text


@pytest.mark.parametrize(
    ("variables", "is_on"),
    [
        ({"USE_SMHOOK": "0"}, False),
        ({"USE_SMHOOK": "Off"}, False),
        ({"USE_SMDEBUG": "FALSE"}, False),
        ({"USE_SMDEBUG": "no"}, False),
        ({"USE_SMDEBUG": "0", "USE_SMHOOK": "1"}, True),
    ],
)
def test_the_off_switch(out_dir, monkeypatch, caplog, variables, is_on):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with BaseHook(out_dir) as hook:
        run_steps(hook, [1.0])
        hook.save_scalar("x", 1)
        hook.load_state_dict(hook.state_dict())
        assert hook.flush()
    assert os.path.exists(out_dir) == is_on
    assert caplog.text.count("smhook is off: USE_SM") == (not is_on)


@pytest.mark.parametrize(
    ("version", "is_on"), [("1.9", False), ("2.0.0a0+git", True), ("99", True)]
)
def test_only_an_old_framework_turns_the_hook_off(out_dir, caplog, version, is_on):
    class Hook(BaseHook):
        framework, oldest_version = "toy", "2.0"

        def _framework_version(self):
            return version

    with Hook(out_dir) as hook:
        run_steps(hook, [1.0])
    assert os.path.exists(out_dir) == is_on
    assert ("toy 2.0 or later" in caplog.text) != is_on


def test_an_unused_hook_says_so_and_leaves_a_readable_run(out_dir, caplog):
    hook = BaseHook(out_dir)
    hook.close()
    hook.close()
    assert caplog.text.count("No step was recorded") == 1
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.tensor_names(), trial.loaded_all_steps) == ([], [], True)


def test_a_second_hook_closes_the_first_and_carries_on(out_dir, caplog):
    first = BaseHook(out_dir)
    run_steps(first, [0.0, 1.0])
    with BaseHook(out_dir, resume=True) as second:
        run_steps(second, [2.0])
        run_steps(first, [99.0])
    trial = smhook.create_trial(out_dir)
    assert losses(trial, modes.TRAIN) == {0: 0, 1: 1, 2: 2}
    assert [attempt.status for attempt in trial.attempts()] == ["finished", "finished"]
    assert "continuing the training" in caplog.text


def test_a_checkpoint_supersedes_the_steps_after_it(out_dir):
    with BaseHook(out_dir) as hook:
        run_steps(hook, [0.0, 1.0])
        state = json.loads(json.dumps(hook.state_dict()))
        run_steps(hook, [2.0, 3.0, 4.0])
    with BaseHook(out_dir) as hook:
        hook.load_state_dict(state)
        run_steps(hook, [20.0])
        with pytest.raises(ConfigError, match="state_dict"):
            hook.load_state_dict({"epoch": 3})
    first, _ = smhook.create_trial(out_dir).attempts()
    assert losses(smhook.create_trial(out_dir)) == {0: 0, 1: 1, 2: 20}
    assert list(losses(smhook.create_trial(out_dir, attempt=first.number))) == [0, 1, 2, 3, 4]


def test_exit_closes_the_hook_and_records_an_exception(out_dir):
    result = run_python(
        """
        import sys, smhook
        hook = smhook.BaseHook(sys.argv[1])
        with hook.step():
            hook.record_loss(1.0)
        raise KeyError("batch")
        """,
        out_dir,
    )
    trial = smhook.create_trial(out_dir)
    assert result.returncode == 1
    assert losses(trial) == {0: 1}
    assert (trial.status, trial.attempts()[0].detail) == ("exception", "KeyError: 'batch'")


@pytest.mark.parametrize("strict", [False, True])
def test_a_failing_callback_is_reported_once_or_raised(out_dir, caplog, strict):
    with BaseHook(out_dir, strict=strict) as hook, hook.step():
        callback = hook.recorder.guard("dividing", lambda: 1 / 0)
        if strict:
            with pytest.raises(ZeroDivisionError):
                callback()
        else:
            assert (callback(), callback()) == (None, None)
    assert caplog.text.count("dividing failed") == 1
    assert any("dividing failed" in text for text in notices(smhook.create_trial(out_dir)))


def test_the_core_imports_no_framework():
    result = run_python(
        """
        import sys, smhook, smhook.cli
        smhook.cli.build_app()
        print(*{"torch", "tensorflow", "keras", "mxnet", "xgboost", "pandas"} & set(sys.modules))
        """
    )
    assert (result.stdout.strip(), result.returncode) == ("", 0)


def test_a_copy_of_a_hook_records_nothing(out_dir):
    with BaseHook(out_dir) as hook:
        run_steps(hook, [1.0])
        run_steps(copy.deepcopy(hook), [99.0])
        run_steps(hook, [2.0])
    assert losses(smhook.create_trial(out_dir)) == {0: 1, 1: 2}
