import numpy as np
import pytest

import smhook
from smhook import BaseHook, SaveConfig, modes
from smhook.values.info import Kind, Shard
from tests.helpers import record
from tests.rules.helpers import falling

WEIGHT = np.array([[3.0, -4.0], [1.0, 2.0]], np.float32)
START = [*range(10), 25, 50]


def looks(hook, steps, between=lambda step: None, loss=lambda step: 1.0):
    """The steps on which the weight was measured."""
    with hook:
        for step in range(steps):
            record(hook, {"fc.weight": WEIGHT, "loss": np.float32(loss(step))}, modes.TRAIN)
            between(step)
    return smhook.create_trial(hook.out_dir).tensor("fc.weight").steps()


def test_a_calm_run_is_looked_at_ever_less(out_dir):
    assert looks(BaseHook(out_dir), 330) == [*START, 100, 200, 300]


def test_look_closely_adds_the_next_steps(out_dir):
    hook = BaseHook(out_dir)
    seen = looks(hook, 150, lambda step: step == 97 and hook.recorder.look_closely(4))
    assert seen == [*START, 98, 99, 100, 101]
    assert smhook.create_trial(out_dir).tensor("probe/extra_look").steps() == [98, 99, 101]


def test_a_schedule_of_the_users_is_kept_exactly(out_dir):
    hook = BaseHook(out_dir)
    hook.get_collection("health").save_config = SaveConfig(save_interval=40)
    assert looks(hook, 100, lambda step: hook.recorder.look_closely(3)) == [0, 40, 80]


def test_asking_on_every_step_gets_one_more_look_in_200(out_dir):
    hook = BaseHook(out_dir)
    seen = looks(hook, 1000, lambda step: hook.recorder.look_closely(8))
    assert len([step for step in seen if step < 100]) == len(START) + 24
    assert len([step for step in seen if step >= 100 and step % 100]) == 4


def test_evaluation_thins_out_too(out_dir):
    with BaseHook(out_dir) as hook:
        for _ in range(210):
            record(hook, {"fc_output_0": WEIGHT}, modes.EVAL, Kind.OUTPUT)
    assert smhook.create_trial(out_dir).tensor("fc_output_0").steps() == [*START, 100, 200]


def test_a_resumed_run_gets_three_early_looks(out_dir):
    looks(BaseHook(out_dir), 110)
    seen = looks(BaseHook(out_dir, resume=True), 200)
    assert [step for step in seen if step >= 110] == [125, 150, 175, 200, 300]


@pytest.mark.parametrize("factor", [4, 0.1])
def test_a_loss_that_moves_is_looked_into_at_once(out_dir, factor):
    losses = falling(190) * np.where(np.arange(190) < 160, 1, factor)
    seen = looks(BaseHook(out_dir, rules=False), 190, loss=losses.__getitem__)
    assert next(step for step in seen if step > 100) == 161


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_a_noisy_loss_costs_few_looks(out_dir, noise):
    seen = looks(BaseHook(out_dir, rules=False), 1000, loss=falling(1000, noise).__getitem__)
    assert len(set(seen) - {*START, *range(0, 1000, 100)}) <= 3


def test_shards_are_seen_on_the_same_steps_whatever_one_rank_asks(out_dir):
    with BaseHook(out_dir) as hook:
        hook.recorder.declare("fc.weight", Kind.WEIGHT, shard=Shard((0, 0), (2, 2)))
        hook.recorder.declare("fc_output_0", Kind.OUTPUT)
        for step in range(130):
            record(hook, {"fc.weight": WEIGHT, "fc_output_0": WEIGHT})
            if step == 60:
                hook.recorder.look_closely(1)
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("fc.weight").steps() == [*START, 75, 100, 125]
    assert trial.tensor("fc_output_0").steps() == [*START, 61, 75, 100, 125]
