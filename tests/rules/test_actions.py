"""smdebug's `action_str`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import smhook
from smhook.exceptions import ConfigError, NoMoreData
from smhook.rules import Rule, check, invoke_rule
from tests.helpers import notices
from tests.rules.helpers import Run

STOP = '[{"name": "stoptraining", "training_job_prefix": "job"}]'


class Big(Rule):
    def __init__(self, base_trial=None, action=STOP):
        super().__init__(base_trial, action_str=action)

    def invoke_at_step(self, step):
        return self.base_trial.tensor("loss").value(step) > 5


def train(out_dir, losses, rules):
    with smhook.BaseHook(out_dir, rules=rules) as hook:
        for loss in losses:
            with hook.step():
                hook.record_loss(loss)
    return smhook.create_trial(out_dir)


@pytest.mark.parametrize("rule", [Big, Big(), Big(action='{"name": "StopTraining"}')])
def test_the_rule_stops_training_while_the_others_only_warn(out_dir, rule):
    # The NaN leads, and explains whatever follows.
    with pytest.raises(smhook.StopTraining, match="big at TRAIN step 3"):
        train(out_dir, [1, math.nan, 1, 9, 1, 1], ["default", rule])
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.status) == ([0, 1, 2, 3], "stopped")


def test_adapters_know_that_a_stop_may_come(out_dir):
    recorder = Run(out_dir, rules=[Big], on_finding="warn").recorder
    assert recorder.settings.may_stop
    recorder.reconfigure(replace(recorder.settings, rules=[Big(action="")]))
    assert not recorder.settings.may_stop


def test_every_rank_stops_on_the_same_step(out_dir):
    barrier, steps = threading.Barrier(2), {}

    def work(rank):
        with smhook.BaseHook(out_dir, rank=rank, world_size=2, rules=[Big]) as hook:
            recorder = hook.recorder
            recorder.ensure_started()
            for step in range(200):
                if recorder.stop_reason is not None:
                    break
                recorder.begin_step(smhook.modes.TRAIN)
                hook.record_loss(9 if step >= 3 else 1)
                barrier.wait(60)
                recorder.end_step()
            steps[rank] = step

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert 3 < steps[0] == steps[1] < 100


def test_a_message_is_refused_aloud(out_dir):
    action = '[{"name": "email", "endpoint": "a@example.com"}, {"name": "sms", "endpoint": "+1"}]'
    trial = train(out_dir, [1, 9, 9], [Big(action=action)])
    email, sms = notices(trial)
    assert "email" in email and "sms" in sms and "on_finding" in sms
    assert trial.status == "finished"


def test_a_stop_outside_the_job_is_refused_aloud_and_once(out_dir, caplog):
    trial = train(out_dir, [1, 9, 9], False)
    assert [finding.step for finding in check(trial, [Big]).findings] == [1]
    with pytest.raises(NoMoreData):
        invoke_rule(Big(trial))
    assert sum("only inside the job" in message for message in caplog.messages) == 2


@pytest.mark.parametrize("action", ["stop", '["stoptraining"]', '{"name": "halt"}', "[{}]", "3", 3])
def test_a_malformed_action_is_refused_at_once(out_dir, action):
    rules = [{Big: {"action": action}}]
    with pytest.raises(ConfigError, match="action_str of big"):
        smhook.BaseHook(out_dir, rules=rules)
    with pytest.raises(ConfigError, match="action_str of big"):
        check(train(out_dir, [1], False), rules)
