import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import smhook
from smhook import exceptions
from smhook.reader import smdebug
from smhook.storage import LocalStore, open_store
from tests.helpers import run_cli
from tests.smdebug_runs import (
    NAMES,
    assert_equals_expected,
    copy_of,
    expected_of,
    put,
    sample,
    write_collections,
    write_step,
)

END = "training_job_end.ts"
STEP_2_EVENTS = "events/000000000002/000000000002_worker_0.tfevents"
STEP_2_INDEX = "index/000000000/000000000002_worker_0.json"


def described(run):
    return {x.name: (x.kind.value, x.layer) for x in smhook.create_trial(run).infos()}


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_equals_what_smdebug_read(name):
    trial = smhook.create_trial(sample(name))
    assert_equals_expected(trial, expected_of(name))
    assert (trial.loaded_all_steps, trial.status, trial.damage) == (True, "finished", [])
    assert trial.attempts()[0].framework == name.partition("_")[0]
    assert smdebug.verify(open_store(sample(name))) == []


@pytest.mark.parametrize("name", ["torch_full", "keras", "xgboost"])
def test_event_files_are_enough(name, tmp_path):
    run = copy_of(name, tmp_path)
    shutil.rmtree(run / "index")
    assert_equals_expected(smhook.create_trial(run), expected_of(name))


@pytest.mark.parametrize("name", NAMES)
def test_inspect_lists_a_sample(name):
    result = run_cli("inspect", sample(name), "--json")
    assert result.returncode == 0, result.stderr
    listed = [tensor["name"] for tensor in json.loads(result.stdout)["tensors"]]
    assert sorted(listed) == expected_of(name)["tensor_names"]


@pytest.mark.parametrize(
    "dtype", ["int8", "int16", "uint16", "uint32", "uint64", "float16", "complex64", "bool"]
)
def test_dtypes_that_smdebug_misread(out_dir, dtype):
    value = np.array([[-1, 0, 100]]).astype(dtype)
    write_step(out_dir, 0, {"x": value})
    tensor = smhook.create_trial(out_dir).tensor("x")
    assert tensor.value(0).dtype == value.dtype == tensor.dtype(0)
    assert tensor.value(0).tolist() == value.tolist()


def test_a_large_integer_scalar_stays_exact(out_dir):
    write_step(out_dir, 0, {"scalar/tokens": np.array([2**60 + 1])})
    assert smhook.create_trial(out_dir).tensor("scalar/tokens").value(0).item() == 2**60 + 1


def test_pytorch_names_give_kinds_layers_and_order():
    trial = smhook.create_trial(sample("torch_full"))
    assert described(sample("torch_full")).items() >= {
        ("Net_conv.weight", ("weight", "conv")),
        ("Net_head.0.bias", ("bias", "head.0")),
        ("gradient/Net_head.2.weight", ("gradient", "head.2")),
        ("relu_output_0", ("output", "relu")),
        ("Net_input_0", ("batch", None)),
        ("Net_output_0", ("prediction", None)),
        ("CrossEntropyLoss_input_1", ("label", None)),
        ("CrossEntropyLoss_output_0", ("loss", None)),
        ("scalar/lr", ("scalar", None)),
    }
    layers = dict.fromkeys(info.layer for info in trial.infos() if info.layer)
    assert list(layers) == ["conv", "relu", "head.0", "head.1", "head.2", "head"]
    assert trial.tensor("relu_output_0").info.layer_type == "ReLU"
    assert trial.tensor("gradient/Net_conv.bias").info.source == "Net_conv.bias"
    assert "CrossEntropyLoss_output_0" in next(trial.iter_steps()).scalars


def test_keras_and_xgboost_names_give_kinds():
    assert described(sample("keras")).items() >= {
        ("dense_1/weights/dense_1/kernel:0", ("weight", "dense_1")),
        ("dense/weights/dense/bias:0", ("bias", "dense")),
        ("SGD/momentum:0", ("optimizer", None)),
        ("accuracy", ("metric", None)),
        ("loss", ("loss", None)),
    }
    assert described(sample("xgboost")).items() >= {
        ("validation-logloss", ("metric", None)),
        ("trees/Yes", ("table", None)),
        ("labels", ("label", None)),
    }


def test_mxnet_names_give_kinds_and_layers():
    assert described(sample("mxnet")).items() >= {
        ("dense0_weight", ("weight", "dense0")),
        ("batchnorm0_beta", ("bias", "batchnorm0")),
        ("batchnorm0_running_var", ("buffer", "batchnorm0")),
        ("gradient/batchnorm0_gamma", ("gradient", "batchnorm0")),
        ("dense0_relu_output_0", ("output", "dense0_relu")),
        ("hybridsequential0_input_0", ("batch", None)),
        ("softmaxcrossentropyloss0_output_0", ("loss", None)),
    }


def test_names_that_no_sample_has(out_dir):
    expected = {
        "DistributedDataParallel_module.fc_1.weight": ("weight", "fc_1"),
        "module.fc_1_output_0": ("output", "fc_1"),
        "gradient/OptimizedModule__orig_mod.0.weight": ("gradient", "0"),
        "nll_loss_output_0": ("loss", None),
        "weights/dense/kernel:0": ("weight", "dense"),
        "gradients/dense/kernelGrad": ("gradient", "dense"),
        "dense/outputs": ("output", "dense"),
        "my_tensor": ("custom", None),
    }
    write_step(out_dir, 0, dict.fromkeys(expected, np.ones(2)))
    assert described(out_dir) == expected


def test_reductions_without_a_shape_do_not_invent_one(out_dir):
    write_step(out_dir, 0, {"smdebug/reductions/mean/w": 2.0})
    write_step(out_dir, 1, {}, shapes={"y": [4, 3]})
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("w").reduction_value(0, "mean") == 2.0
    with pytest.raises(exceptions.ShapeUnavailableForStep):
        trial.tensor("w").shape(0)
    with pytest.raises(exceptions.TensorUnavailableForStep):
        trial.tensor("w").reduction_value(0, "sum")
    assert trial.tensor("y").shape(1) == (4, 3)


def test_a_step_is_complete_once_every_worker_has_it(out_dir):
    write_collections(out_dir, workers=2)
    for step in (0, 1):
        write_step(out_dir, step, {"w": [step]})
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.steps(show_incomplete_steps=True)) == ([], [0, 1])
    write_step(out_dir, 0, {"w": [7]}, "worker_1")
    assert (trial.steps(), trial.workers()) == ([0], ["worker_0", "worker_1"])
    assert [trial.tensor("w").value(0, worker=x).item() for x in (None, "worker_1")] == [0, 7]
    put(out_dir, END)
    assert (trial.steps(), trial.loaded_all_steps) == ([0, 1], True)
    assert trial.tensor("w").workers(1) == ["worker_0"]


def test_an_ended_job_does_not_wait_for_a_worker_that_never_wrote(out_dir):
    write_collections(out_dir, workers=4)
    write_step(out_dir, 0, {"w": [1]}, "_replica-0_task-0_device-GPU-0")
    put(out_dir, END)
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.workers()) == ([0], ["/replica:0/task:0/device:GPU:0"])


def test_a_killed_job_of_two_workers():
    trial = smhook.create_trial(sample("torch_killed"))
    assert (trial.steps(), trial.damage, trial.loaded_all_steps) == ([0, 1], [], False)
    assert trial.has_passed_step(2) is smhook.StepState.NOT_YET_AVAILABLE
    assert trial.tensor("int8").value(1, worker="worker_1").tolist() == [-1, 2]
    assert trial.tensor("int16").value(1).tolist() == [-300, 2]
    assert (
        len({trial.tensor("MSELoss_output_0").value(0, worker=x).item() for x in trial.workers()})
        == 2
    )
    assert set(trial.tensor("module.relu_output_0").reduction_values(0)) == {
        ("mean", False),
        ("max", False),
    }


def test_an_index_waits_for_its_event_file(tmp_path):
    run = copy_of("torch_full", tmp_path)
    data = (run / STEP_2_EVENTS).read_bytes()
    (run / STEP_2_EVENTS).unlink()
    assert "is missing" in smhook.create_trial(run).damage[0]
    (run / END).unlink()
    trial = smhook.create_trial(run)
    assert 2 not in trial.steps() and trial.damage == []
    put(run, STEP_2_EVENTS, data)
    assert trial.tensor("Net_conv.weight").value(2).shape == (2, 1, 3, 3)


@pytest.mark.parametrize("text", ["", '{"meta": {"mode": "TRA', "[]", "[" * 100_000])
def test_a_broken_index_costs_no_data(tmp_path, text):
    run = copy_of("torch_full", tmp_path)
    (run / STEP_2_INDEX).write_text(text)
    trial = smhook.create_trial(run)
    assert trial.tensor_names(step=2) == smhook.create_trial(sample("torch_full")).tensor_names(
        step=2
    )
    (line,) = trial.damage
    assert STEP_2_INDEX in line


def test_a_cut_event_file_keeps_its_whole_records(tmp_path):
    run = copy_of("torch_full", tmp_path)
    put(run, STEP_2_EVENTS, (run / STEP_2_EVENTS).read_bytes()[:600])
    trial = smhook.create_trial(run)
    assert trial.tensor_names(step=2) == ["Net_conv.bias", "Net_conv.weight"]
    (line,) = smdebug.verify(open_store(run))
    assert STEP_2_EVENTS in line and "cut short" in line


def test_a_damaged_frame_is_named_with_file_and_offset(tmp_path):
    run = copy_of("torch_full", tmp_path)
    put(run, STEP_2_EVENTS, b"\xff" + (run / STEP_2_EVENTS).read_bytes()[1:])
    with pytest.raises(exceptions.DamagedData, match=f"{STEP_2_EVENTS} at offset 0"):
        smhook.create_trial(run).tensor("Net_conv.weight").value(2)
    assert len(smdebug.verify(open_store(run))) == 1


def test_an_index_cannot_lead_out_of_the_run(tmp_path):
    run = copy_of("torch_full", tmp_path)
    index = json.loads((run / STEP_2_INDEX).read_text())
    index["meta"]["event_file_name"] = "../elsewhere"
    (run / STEP_2_INDEX).write_text(json.dumps(index))
    assert_equals_expected(smhook.create_trial(run), expected_of("torch_full"))


def test_a_shape_is_read_without_its_tensor(out_dir, monkeypatch):
    write_step(out_dir, 0, {"a": np.zeros((500, 1000)), "b": np.zeros(500_000)})
    sizes, read = [], LocalStore.read

    def counted(*arguments):
        data = read(*arguments)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(LocalStore, "read", counted)
    assert smhook.create_trial(out_dir).tensor("a").shape(0) == (500, 1000)
    assert 0 < sum(sizes) < 5000


def test_a_long_run_is_not_listed_at_every_query(out_dir, monkeypatch):
    for step in range(501):
        write_step(out_dir, step, {"loss": 1.0})
    clock = itertools.count()
    monkeypatch.setattr(smdebug.source, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    trial = smhook.create_trial(out_dir)
    write_step(out_dir, 501, {"loss": 1.0})
    counts = [len(trial.steps()) for _ in range(12)]
    assert (counts[0], counts[-1]) == (501, 502)
