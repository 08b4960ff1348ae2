"""What a third party's adapter gets from the kit."""

import copy

import numpy as np
import pytest

import smhook
from smhook.adapter import Kind, Phase, PrivateNames, Signals, naming
from smhook.adapter.boosting import BoostingHook
from smhook.exceptions import MissingFeature
from smhook.profiler import breakdown
from tests.helpers import notices
from tests.profiler.conftest import clock  # noqa: F401

TRAIN = smhook.modes.TRAIN


def test_it_can_mark_phases(out_dir, clock):  # noqa: F811
    class Hook(smhook.BaseHook):
        def train(self):
            self.recorder.begin_step(TRAIN)
            self._profiler.during(Phase.FORWARD, clock.sleep, 3)
            self._profiler.during(Phase.BACKWARD, clock.sleep, 5)
            self.recorder.end_step()

    for profile in (False, True):
        with Hook(out_dir, profile=profile, strict=True) as hook:
            for _ in range(3):
                hook.train()
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("profile/backward").series().values == pytest.approx([0.005] * 3)
    assert "forward" in breakdown(trial).phases


def test_several_optimizers_and_scalers_make_one_set_of_signals(out_dir):
    with smhook.BaseHook(out_dir, strict=True) as hook:
        signals = Signals(hook.recorder)
        for skipping in (1, None):
            step = hook.recorder.begin_step(TRAIN)
            for optimizer, scale in enumerate((64.0, 8.0, 32.0)):
                signals.learning_rate(step, 0.5, optimizer, group=optimizer % 2)
                signals.scaling(step, scale, was_skipped=optimizer == skipping)
    trial = smhook.create_trial(out_dir)
    assert {x: list(trial.tensor(x).values().values()) for x in trial.tensor_names()} == {
        **{x: [0.5, 0.5] for x in ("learning_rate", "learning_rate_2/1", "learning_rate_3")},
        "loss_scale": [8, 8],
        "update_skipped": [1, 0],
    }


def test_a_norms_shift_is_a_bias_under_any_name():
    biases = ["bias", "beta", "in_proj_bias", "batchnorm0_beta", "Bias"]
    assert {naming.kind_of_parameter(name) for name in biases} == {Kind.BIAS}
    assert {naming.kind_of_parameter(x) for x in ("gamma", "kernel", "betas")} == {Kind.WEIGHT}


def test_a_missing_private_name_turns_its_feature_off_with_one_notice(out_dir):
    features = {
        "Adding": {"add": "numpy:add", "gone": ("numpy:_gone", None), "also": "numpy._gone:x"},
        "Sizing": {"size": ".size", "total": ".sum()", "area": ("._area", 0)},
    }
    names, ones = PrivateNames({}, "NumPy", features), np.ones(3)
    assert names.find("gone") is None
    with smhook.BaseHook(out_dir, strict=True) as hook, hook.step():
        names.report_to(hook.recorder)
        assert names.find("add") is np.add
        assert [names.find(name)(ones) for name in ("size", "total", "area")] == [3, 3, 0]
        assert hook.recorder.guard("adding", names.find)("also") is None
    assert notices(smhook.create_trial(out_dir)) == [
        "Adding is off: this version of NumPy has no numpy._gone. Training goes on.",
        "Sizing is off: this version of NumPy has no ndarray._area. Training goes on.",
    ]
    with pytest.raises(MissingFeature):
        names.find("also")


def test_a_boosting_hooks_copy_can_be_flushed_while_it_sleeps(out_dir):
    with BoostingHook(out_dir) as hook:
        assert copy.deepcopy(hook).flush()
