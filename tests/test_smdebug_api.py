"""smdebug's names, argument order and errors, as its users' scripts rely on them."""

import inspect

import numpy as np
import pytest

import smhook
from smhook import exceptions, modes
from smhook.rules import Rule, check, invoke_rule
from smhook.trials import StepState, Tensor, Trial, create_trial
from tests.helpers import record
from tests.smdebug_runs import NAMES, sample, write_step

SCHEDULE = "save_interval start_step end_step save_steps"
SIGNATURES = {
    smhook.BaseHook: "out_dir export_tensorboard tensorboard_dir dry_run reduction_config "
    "save_config include_regex include_collections save_all include_workers",
    smhook.BaseHook.create_from_json_file: "json_file_path",
    smhook.BaseHook.save_scalar: "name value sm_metric",
    smhook.BaseHook.save_tensor: "tensor_name tensor_value collections_to_write",
    smhook.BaseHook.record_tensor_value: "tensor_name tensor_value",
    smhook.SaveConfig: f"mode_save_configs {SCHEDULE}",
    smhook.SaveConfigMode: SCHEDULE,
    smhook.ReductionConfig: "reductions abs_reductions norms abs_norms save_raw_tensor save_shape",
    smhook.Collection: "name include_regex tensor_names reduction_config save_config "
    "save_histogram",
    create_trial: "path name",
    Trial.tensor_names: "show_prefixed_tensors step mode regex collection",
    Trial.steps: "mode show_incomplete_steps",
    Trial.global_step: "mode mode_step",
    Trial.collection: "coll_name",
    Trial.wait_for_steps: "required_steps mode",
    **dict.fromkeys([Trial.tensor, Trial.has_tensor], "tname"),
    **dict.fromkeys([Trial.mode, Trial.mode_step, Trial.mode_modestep], "global_step"),
    **dict.fromkeys(
        [Trial.has_passed_step, Trial.inputs, Trial.labels, Trial.predictions], "step mode"
    ),
    **dict.fromkeys([Tensor.value, Tensor.shape, Tensor.reduction_values], "step_num mode worker"),
    Tensor.steps: "mode show_incomplete_steps",
    Tensor.values: "mode worker",
    Tensor.reduction_value: "step_num reduction_name mode worker abs",
    Tensor.workers: "step_num mode",
    Tensor.prev_steps: "step n mode",
}


@pytest.fixture(scope="module")
def trial():
    return create_trial(sample("torch_full"), "job", parallel=False, check=True, index_mode=True)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_arguments_have_smdebugs_names_and_order(function):
    expected = SIGNATURES[function].split()
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    assert names[: len(expected)] == expected


def test_exceptions_have_smdebugs_names():
    names = """StepUnavailable StepNotYetAvailable TensorUnavailable TensorUnavailableForStep
        ShapeUnavailableForStep InvalidWorker NoMoreData MissingCollectionFiles IndexReaderException
        InvalidCollectionConfiguration RuleEvaluationConditionMet
        InsufficientInformationForRuleInvocation"""
    for name in names.split():
        assert issubclass(getattr(exceptions, name), exceptions.SMDebugError)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        ("StepUnavailable", lambda trial: trial.tensor("Net_conv.bias").value(1)),
        ("StepUnavailable", lambda trial: trial.wait_for_steps([1])),
        ("NoMoreData", lambda trial: trial.wait_for_steps([99])),
        ("TensorUnavailable", lambda trial: trial.tensor("absent")),
        ("TensorUnavailableForStep", lambda trial: trial.tensor("scalar/lr").value(2)),
        ("ShapeUnavailableForStep", lambda trial: trial.tensor("scalar/lr").shape(2)),
        ("InvalidWorker", lambda trial: trial.tensor("scalar/lr").value(0, worker="worker_1")),
    ],
)
def test_the_reader_raises_smdebugs_errors(trial, error, call):
    with pytest.raises(getattr(exceptions, error)):
        call(trial)


def test_the_trial(trial):
    assert (trial.name, trial.global_step(modes.EVAL, 2)) == ("job", 6)
    assert (trial.mode(7), trial.mode_step(7)) == (modes.TRAIN, 4)
    assert trial.steps(mode=None) == trial.steps()
    assert trial.tensor_names(mode=modes.PREDICT) == []
    assert trial.tensor_names(step=0, mode=modes.EVAL, regex="^gradient") == []
    assert [trial.has_passed_step(x) for x in (0, 1)] == [StepState(1), StepState(0)]
    assert trial.collection("gradients").include_regex == ["^gradient"]
    assert trial.collection("weights").save_config.get_save_config(modes.EVAL).save_interval == 2
    shapes = [[x.shape for x in get(0)] for get in (trial.inputs, trial.labels, trial.predictions)]
    assert shapes == [[(4, 1, 4, 4)], [(4,)], [(4, 3)]]


def test_the_tensor(trial):
    tensor = trial.tensor("Net_head.0.weight")
    assert tensor.prev_steps(6, n=2, mode=modes.TRAIN) == [4, 6]
    assert list(tensor.values(modes.EVAL)) == [0, 2, 4]
    value = tensor.value(0)
    assert tensor.reduction_value(0, "max", abs=True) == np.abs(value).max()
    assert tensor.reduction_value(0, "l2") == pytest.approx(np.sqrt(np.square(value).sum()))


def test_a_sagemaker_metric_is_stored(out_dir):
    with smhook.BaseHook(out_dir, include_collections=["sm_metrics"]) as hook, hook.step():
        hook.save_scalar("accuracy", 0.5, sm_metric=True)
    trial = create_trial(out_dir)
    assert trial.tensor_names(collection="sm_metrics") == ["scalar/accuracy"]
    assert trial.tensor("scalar/accuracy").value(0) == 0.5


class LossBelow(Rule):
    def __init__(self, base_trial, threshold):
        super().__init__(base_trial, action_str="")
        self.threshold, self.seen = threshold, []

    def set_required_tensors(self, step):
        self.req_tensors.add(r".*Loss_output", [step], should_match_regex=True)

    def invoke_at_step(self, step):
        self.seen.append(step)
        return any(tensor.value(step) < self.threshold for tensor in self.req_tensors.get())


def test_a_rule_is_invoked_at_each_saved_step(trial):
    quiet = LossBelow(trial, 0)
    invoke_rule(quiet, start_step=1, end_step=9)
    assert quiet.seen == [2, 4, 6, 7]
    with pytest.raises(exceptions.NoMoreData):
        invoke_rule(LossBelow(trial, 0))
    firing = LossBelow(trial, 1.1)
    with pytest.raises(exceptions.RuleEvaluationConditionMet):
        invoke_rule(firing, raise_eval_cond=True)
    losses = trial.tensor("CrossEntropyLoss_output_0").values()
    assert firing.seen[-1] == min(step for step, loss in losses.items() if loss < 1.1)


@pytest.mark.parametrize("name", [*NAMES, "torch_killed"])
def test_the_rules_run_on_a_stored_run(name):
    result = check(sample(name))
    assert result.passed and result.findings == []
    assert all(each.reason.startswith("no data") for each in result.skipped)


@pytest.mark.parametrize(
    "tag", ["gradient/Net_fc.weight", "smdebug/reductions/mean/gradient/Net_fc.weight"]
)
def test_a_nan_in_a_stored_run_is_found(out_dir, tag):
    for step in range(4):
        write_step(out_dir, step, {tag: np.nan if step >= 2 else 0.1})
    (finding,) = check(out_dir).findings
    assert (finding.rule, finding.step, finding.layer) == ("exploding_tensor", 2, "fc")


def test_an_old_run_without_an_end_marker_is_not_called_stalled(out_dir):
    for step in range(3):
        write_step(out_dir, step, {"loss": 1 / (step + 1)})
    assert check(out_dir).findings == []


def test_collection_keys_select_collections(out_dir):
    with smhook.BaseHook(out_dir, include_collections=[smhook.CollectionKeys.WEIGHTS]) as hook:
        record(hook, {"w": np.ones(2)})
    assert create_trial(out_dir).tensor_names(collection="weights") == ["w"]
    keys = {key: name for key, name in vars(smhook.CollectionKeys).items() if key.isupper()}
    assert all(name == key.lower() for key, name in keys.items())
