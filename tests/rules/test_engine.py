import math
import re
import threading
import time
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest

import smhook
from smhook.exceptions import ConfigError, NoMoreData, RuleEvaluationConditionMet
from smhook.rules import Rule, check, invoke_rule, registry
from smhook.rules.builtin import RULES, DeadRelu
from smhook.rules.engine import Engine
from smhook.values.info import Kind, TensorInfo
from smhook.values.step import Step
from tests.rules.helpers import EVAL, TRAIN, Run, falling, saving, skipped

NAMES = """exploding_tensor vanishing_gradient dead_relu saturated_activation weight_update_ratio
poor_weight_initialization all_zero unchanged_tensor tensor_variance loss_not_decreasing overfit
validation_leak data_shift
overtraining class_imbalance confusion check_input_images nlp_sequence_ratio similar_across_runs
stalled_training_rule feature_importance_overweight tree_depth parameter_not_updated
missing_zero_grad double_softmax wrong_mode repeated_batch loss_spike half_precision_range
replica_divergence attention_collapse activation_growth router_collapse
loss_broadcast wrong_axis label_alignment padding_in_loss constant_output
discarded_gradients scaled_clipping unused_clipping optimizer_state_lost updates_rounded_away
schedule_overrun frozen_layer_drifts weights_changed_outside sample_mixing future_leak
sorted_classes"""
OPT_IN = {"tensor_variance", "nlp_sequence_ratio", "similar_across_runs"}


@dataclass
class HighLoss(Rule):
    limit: float = 5.0

    def observe(self, step):
        if step.scalars["loss"] > self.limit:
            return self.finding(step, "The loss is high.", tensor="loss")


class HighLossAsInSmdebug(Rule):
    def __init__(self, base_trial, limit=5.0):
        super().__init__(base_trial)
        self.limit = limit

    def set_required_tensors(self, step):
        for name in self.base_trial.tensor_names(collection="losses"):
            self.req_tensors.add(name, steps=[step])

    def invoke_at_step(self, step):
        return any(tensor.value(step) > self.limit for tensor in self.req_tensors.get())


class Broken(Rule):
    def observe(self, step):
        raise KeyError("no such thing")


def names(rules):
    return {choice.name for choice in registry.choose(rules)}


def test_every_rule_is_known_and_only_three_are_left_to_be_asked_for():
    assert {rule.name for rule in RULES} == set(NAMES.split())
    assert names(None) == set(NAMES.split()) - OPT_IN


def test_the_forms_of_rules():
    assert names(False) == names([]) == names("none") == set()
    assert names("dead_relu, overfit") == names([DeadRelu(), "overfit"]) == {"dead_relu", "overfit"}
    assert names(["default", HighLoss]) == names(None) | {"high_loss"}
    assert names({"overfit": "false", "tensor_variance": {}}) == names(None) ^ {
        "overfit",
        "tensor_variance",
    }
    assert names(f"{__name__}:HighLoss") == {"high_loss"}
    (choice,) = registry.choose([{"all_zero": {"threshold": "90", "collection_names": "a, b"}}])
    assert choice.parameters == {"threshold": 90, "collection_names": ["a", "b"]}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("dead_rellu", "Did you mean 'dead_relu'"),
        ({"dead_relu": {"threshold_layers": 1}}, "Did you mean 'threshold_layer'"),
        ({"dead_relu": {"threshold_layer": "many"}}, "dead_relu.threshold_layer must be a number"),
        ([DeadRelu(threshold_layer=150)], "from 0 to 100"),
        ({"overfit": {"patience": 0}}, "least valid value is 1"),
        ({"all_zero": {"tensor_regex": "("}}, "not a regular expression"),
        ([{HighLoss: {"limits": 1}}], "Did you mean 'limit'"),
        ({"nlp_sequence_ratio": {"token_thresholds_percent": [1, 2]}}, "one for each"),
        ([len], "neither a rule's name"),
        ("no_such_module:Rule", "cannot be loaded"),
    ],
)
def test_a_mistake_is_refused_at_once(out_dir, rules, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        smhook.BaseHook(out_dir, rules=rules)
    with pytest.raises(ConfigError, match=re.escape(message)):
        check(out_dir, rules)


def test_a_rule_without_data_is_skipped_and_never_passed(out_dir):
    result = Run(out_dir, rules=NAMES.split()).finish()
    assert (result.findings, result.passed) == ([], [])
    assert skipped(result).keys() == set(NAMES.split())
    assert all(reason.startswith("no data") for reason in skipped(result).values())


def test_a_loss_alone_feeds_only_the_rules_that_read_it(out_dir):
    result = Run(out_dir).losses(falling(100)).finish()
    assert set(result.passed) == {
        *("exploding_tensor", "loss_spike", "loss_not_decreasing", "stalled_training_rule"),
        "job_failed",
    }


@pytest.mark.parametrize("rule", [HighLoss, HighLoss(), HighLossAsInSmdebug])
def test_a_users_rule_runs_inside_the_job_and_afterwards(out_dir, rule):
    assert Run(out_dir, rules=[rule]).losses([1, 2, 9, 9]).found() == [(rule.name, None, 2)]


def test_a_rule_from_an_entry_point_joins_the_default_set(out_dir, tmp_path, monkeypatch, request):
    package = tmp_path / "high_loss-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: high-loss\nVersion: 1.0\n")
    entries = f"[smhook.rules]\nhigh_loss = {__name__}:HighLoss\ngone = no_such_module:Rule\n"
    (package / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    registry._installed.cache_clear()
    request.addfinalizer(registry._installed.cache_clear)
    assert Run(out_dir).losses([1, 9]).found() == [("high_loss", None, 1)]


def test_a_rule_that_raises_is_skipped_and_the_others_run(out_dir):
    result = Run(out_dir, rules=[Broken, HighLoss]).losses([1, 9]).finish()
    assert [finding.rule for finding in result.findings] == ["high_loss"]
    assert skipped(result) == {"broken": "it raised KeyError: 'no such thing'"}
    (notice,) = smhook.create_trial(out_dir).notes("notice")
    assert "the rule broken failed" in notice.data["message"]


def test_one_cause_leads_and_the_rest_are_beneath_it(out_dir):
    run = Run(out_dir)
    for _ in range(120):
        step = run.begin(2.3)
        run.network(step, gradients=(0, 0, 1e-2))
        if run.probes.due(step):
            for layer in ("act2", "act3"):
                run.probes.activation(step, layer, "relu", np.zeros((32, 16)), -1, layer=layer)
    (finding,) = run.finish().findings
    assert (finding.rule, finding.layer, finding.step) == ("dead_relu", "act2", 0)
    assert {(x.rule, x.layer) for x in finding.consequences} == {
        *(("dead_relu", "act3"), ("all_zero", "fc1"), ("all_zero", "fc2")),
        ("loss_not_decreasing", None),
    }


def test_rules_start_afresh_with_each_attempt(out_dir):
    Run(out_dir).losses(falling(200)).hook.close()
    assert Run(out_dir).losses(5 * falling(200)).found() == []


def test_stop_raises_and_leaves_the_reason_in_the_run(out_dir):
    hook = smhook.BaseHook(out_dir, on_finding="stop")
    with pytest.raises(smhook.StopTraining, match="exploding_tensor at TRAIN step 2"), hook:
        for loss in (1.0, 0.9, math.nan, 0.8):
            with hook.step():
                hook.record_loss(loss)
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.status) == ([0, 1, 2], "stopped")
    assert [note.data["rule"] for note in trial.notes("finding")] == ["exploding_tensor"]


def test_warn_logs_once(out_dir, caplog):
    Run(out_dir, on_finding="warn").losses([1, math.nan, math.nan]).hook.close()
    assert sum("exploding_tensor" in message for message in caplog.messages) == 1


def test_steps_that_wait_to_be_judged_together_get_the_same_verdict(out_dir):
    Run(out_dir, on_finding="warn").losses([*falling(100), 30, 0.2]).hook.close()
    (note,) = smhook.create_trial(out_dir).notes("finding")
    assert [note.data] == check(out_dir).to_json()["findings"]
    assert (note.data["rule"], note.data["step"]) == ("loss_spike", 100)


def test_rules_can_be_changed_during_training(out_dir):
    run = Run(out_dir, rules=False).losses([9, 1])
    run.recorder.reconfigure(replace(run.recorder.settings, rules=[HighLoss]))
    run.losses([1, 9]).hook.close()
    assert [(finding.rule, finding.step) for finding in run.live] == [("high_loss", 3)]


def test_a_callback_may_stop_training_and_cannot_break_it(tmp_path):
    def stop(finding):
        raise smhook.StopTraining("enough")

    for callback, reason in ((stop, "enough"), (lambda finding: 1 / 0, None)):
        run = Run(tmp_path / str(reason), on_finding=callback).losses([math.nan, 1])
        assert run.recorder.stop_reason == reason


def test_following_reports_while_the_job_runs_and_ends_with_it(out_dir):
    run, found, results = Run(out_dir).losses([1, math.nan]), threading.Event(), []
    run.recorder.finish_step()
    run.hook.flush()
    options = {"follow": True, "on_finding": lambda finding: found.set()}
    follower = threading.Thread(target=lambda: results.append(check(out_dir, **options)))
    follower.start()
    assert found.wait(60)
    assert follower.is_alive()
    afterwards = run.losses([1, 1]).finish()
    follower.join(60)
    assert results == [afterwards]


def test_a_job_that_stands_still_is_found_from_outside(out_dir):
    run = Run(out_dir).losses([1])
    run.recorder.finish_step()
    run.hook.flush()
    time.sleep(0.05)
    assert check(out_dir).ok
    result = check(out_dir, {"stalled_training_rule": {"threshold": 0.01}}, follow=True, timeout=0)
    assert [(x.rule, x.step) for x in result.findings] == [("stalled_training_rule", 0)]


@pytest.mark.parametrize(
    ("times", "interval", "expected"),
    [([0, 1, 2, 4000], 1, [2]), ([0, 4000, 8000, 12000], 500, []), ([0, 4000, 4001], 1, [0])],
)
def test_a_stall_is_told_from_a_sparse_schedule(times, interval, expected):
    engine = Engine(registry.choose("stalled_training_rule"))
    engine.begin(0)
    steps = [Step(n * interval, TRAIN, n * interval, when) for n, when in enumerate(times)]
    assert [finding.step for step in steps for finding in engine.observe(step)] == expected


def test_memory_does_not_grow_with_the_run():
    engine, infos = Engine(registry.choose()), {"loss": TensorInfo("loss", Kind.LOSS)}
    engine.begin(0)
    losses, sizes = falling(12_000).tolist(), []
    tracemalloc.start()
    for n, loss in enumerate(losses):
        engine.observe(Step(n, TRAIN if n % 9 else EVAL, n, infos=infos, scalars={"loss": loss}))
        if n in (2_000, 11_999):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000


def test_invoke_rule_behaves_as_in_smdebug(out_dir):
    Run(out_dir, **saving("losses", every=2)).losses([1, 9, 1, 1, 9]).hook.close()
    rule = HighLossAsInSmdebug(smhook.create_trial(out_dir))
    invoke_rule(rule, end_step=4, raise_eval_cond=True)
    with pytest.raises(RuleEvaluationConditionMet, match="HighLossAsInSmdebug fired at step 4"):
        invoke_rule(rule, raise_eval_cond=True)
    with pytest.raises(NoMoreData):
        invoke_rule(rule)
