import numpy as np

import smhook
from smhook import BaseHook, SaveConfig, modes
from tests.helpers import record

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
