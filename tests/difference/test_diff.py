import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import smhook
from smhook.difference import NothingToCompare, diff
from smhook.difference.compare import Mismatch, Side, Tolerance, compare
from smhook.exceptions import ConfigError, InvalidWorker
from smhook.values import statistics
from smhook.values.info import Kind, Spec
from smhook.values.step import Block, Step
from tests.helpers import record, run_cli, saving_all
from tests.smdebug_runs import put, sample, write_step

TRAIN, EVAL = smhook.modes.TRAIN, smhook.modes.EVAL
STATISTICS = {"reduction_config": smhook.ReductionConfig(["mean", "std", "max"], norms=["l2"])}
#: In execution order, which is neither the order of the names nor that of their capture.
TENSORS = {
    "z.weight": (Kind.WEIGHT, 0),
    "a.weight": (Kind.WEIGHT, 1),
    "z_output_0": (Kind.OUTPUT, 0),
    "a_output_0": (Kind.OUTPUT, 1),
    "gradient/a.weight": (Kind.GRADIENT, 1),
    "gradient/z.weight": (Kind.GRADIENT, 0),
}


def train(path, changed=(), by=1e-3, steps=4, **arguments):
    """From step 2 on, one element of each `changed` tensor is larger."""
    with saving_all(path, **arguments) as hook:
        recorder = hook.recorder
        entries = [recorder.declare(x, kind, order=n) for x, (kind, n) in sorted(TENSORS.items())]
        for number in range(steps):
            values = [np.arange(6.0).reshape(2, 3) + number for _ in entries]
            for entry, value in zip(entries, values, strict=True):
                value[1, 0] += by * (number >= 2 and entry.name in changed)
            recorder.begin_step(TRAIN).capture(entries, values)
    return path


def holding(path, value):
    with saving_all(path) as hook:
        record(hook, {"x": np.asarray(value)})
    return path


@pytest.mark.parametrize("forms", [({}, {}), (STATISTICS, STATISTICS), ({}, STATISTICS)])
def test_the_first_step_and_its_tensors_in_execution_order(tmp_path, forms):
    a = train(tmp_path / "a", **forms[0])
    same = diff(a, train(tmp_path / "same", **forms[1]))
    assert (same.same, same.first, same.steps_compared, same.tensors_compared) == (True, None, 4, 6)
    b = train(tmp_path / "b", TENSORS, **forms[1])
    result = diff(a, b)
    assert [each.tensor for each in result.differences] == list(TENSORS)
    assert (result.first.mode, result.first.step, result.same) == ("TRAIN", 2, False)
    assert result.first.what == ("l2" if forms[1] else "values")
    assert diff(a, b, atol=2e-3).same and diff(a, b, rtol=1e-3).same
    assert not diff(a, b, atol=1e-5).same
    assert diff(a, b, kinds="gradient").first.tensor == "gradient/a.weight"
    assert diff(a, b, regex="^a_").first.tensor == "a_output_0"


@pytest.mark.parametrize(
    ("a", "b", "what"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], None),
        ([], [], None),
        (1.5, np.float32([1.5]), None),
        (["a", "b"], ["a", "b"], None),
        ([np.nan, 1], [0.0, 1], "values"),
        ([np.inf], [-np.inf], "values"),
        ([2**60], [2**60 + 1], "values"),
        ([1j], [-1j], "values"),
        ([True], [False], "values"),
        (["a", "b"], ["a", "c"], "values"),
        ([[1, 2]], [1, 2], "shape"),
    ],
)
def test_unusual_values(tmp_path, a, b, what):
    first = diff(holding(tmp_path / "a", a), holding(tmp_path / "b", b)).first
    assert (first and first.what) == what


def test_no_tolerance_hides_an_infinity(tmp_path):
    assert not diff(holding(tmp_path / "a", [np.inf]), holding(tmp_path / "b", [1.0]), rtol=1).same


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(-100, 100), st.floats(-0.9, 0.9)), min_size=1, max_size=9))
def test_statistics_never_differ_where_the_elements_agree(pairs):
    tolerance, sides = Tolerance(rtol=1e-3, atol=1e-4), []
    values, shares = np.array(pairs).T
    for x in (values, values + shares * (tolerance.atol + tolerance.rtol * np.abs(values))):
        block = Block(("x",), statistics.ALL, np.array([statistics.measure(x, statistics.ALL)]))
        sides.append(Side(Step(0, TRAIN, 0, specs={"x": Spec("float64", x.shape)}, blocks=[block])))
    assert not isinstance(compare("x", *sides, tolerance), Mismatch)


def test_steps_pair_up_within_their_mode(tmp_path):
    for name, order in (("a", [TRAIN, TRAIN, EVAL]), ("b", [EVAL, TRAIN, EVAL, TRAIN])):
        with saving_all(tmp_path / name) as hook:
            for place, mode in enumerate(order):
                record(hook, {"x": np.array([mode.value, order[:place].count(mode)])}, mode)
    result = diff(tmp_path / "a", tmp_path / "b")
    assert (result.same, result.steps_compared, result.steps_only_in_b) == (True, 3, 1)


def test_two_workers_are_compared_by_what_replicas_share(out_dir):
    for step in range(3):
        for rank in range(2):
            tensors = {"fc_output_0": [rank], "Net_fc.weight": [rank * (step == 2)]}
            write_step(out_dir, step, tensors, f"worker_{rank}")
    put(out_dir, "training_job_end.ts")
    first = diff(out_dir).first
    assert (first.step, first.tensor, first.layer, first.a, first.b) == (
        2,
        "Net_fc.weight",
        "fc",
        0,
        1,
    )
    assert diff(out_dir, worker_a="worker_1", kinds=["output"]).first.a == 1
    with pytest.raises(InvalidWorker):
        diff(out_dir, worker_b="worker_7")


def test_smdebugs_reductions_agree_with_its_whole_tensors():
    result = diff(sample("torch_full"), sample("torch_reductions"), rtol=1e-5)
    assert result.same, result.first
    assert "scalar/lr" in result.only_in_a and result.steps_compared == 4


def test_smdebugs_ranks_agree_but_for_their_own_gradients():
    assert diff(sample("torch_killed")).same
    assert diff(sample("torch_killed"), kinds="gradient").first.step == 0


def test_nothing_in_common_is_an_error_and_not_agreement(tmp_path):
    with pytest.raises(NothingToCompare, match="share no tensor"):
        diff(train(tmp_path / "a"), holding(tmp_path / "b", 1))
    with pytest.raises(ConfigError, match="save_all_workers"):
        diff(tmp_path / "a")
    with pytest.raises(ConfigError, match="rtol"):
        diff(tmp_path / "a", tmp_path / "a", rtol=-1)


def test_the_command(tmp_path):
    a, b = train(tmp_path / "a"), train(tmp_path / "b", ["a_output_0"], by=0.5, steps=5)
    text = run_cli("diff", a, b)
    assert text.returncode == 1
    assert "TRAIN step 2, a_output_0" in text.stdout and "[1, 0]: 5.0 against 5.5" in text.stdout
    data = run_cli("diff", a, b, "--json")
    assert (data.returncode, json.loads(data.stdout)["first"]["tensor"]) == (1, "a_output_0")
    within = run_cli("diff", a, b, "--atol", "0.5")
    assert within.returncode == 0 and "Steps only in B: 1" in within.stdout
    missing = run_cli("diff", a, tmp_path / "absent")
    assert (missing.returncode, len(missing.stderr.splitlines())) == (2, 1)
