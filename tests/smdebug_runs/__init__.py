"""The sample runs, and a writer of smdebug's format for the cases that they lack."""

import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np

import smhook
from smhook.format import dtypes, frames
from smhook.format.event_pb2 import Event

SAMPLES = Path(__file__).parent
NAMES = ("torch_full", "torch_reductions", "keras", "xgboost", "mxnet")


def sample(name):
    return SAMPLES / name / "run"


def copy_of(name, folder):
    return Path(shutil.copytree(sample(name), Path(folder) / name))


def expected_of(name):
    return json.loads((SAMPLES / name / "expected.json").read_text())


def assert_equals_expected(trial, expected):
    assert [mode.name for mode in trial.modes()] == expected["modes"]
    assert {mode: trial.steps(smhook.modes[mode]) for mode in expected["steps"]} == expected[
        "steps"
    ]
    for step, (mode, mode_step) in expected["global_to_mode"].items():
        assert trial.mode_modestep(int(step)) == (smhook.modes[mode], mode_step)
    assert trial.workers() == expected["workers"]
    assert trial.tensor_names() == expected["tensor_names"]
    members = {name: trial.tensor_names(collection=name) for name in trial.collections()}
    assert members == expected["collections"]
    for name, by_mode in expected["tensors"].items():
        tensor = trial.tensor(name)
        for mode, by_step in by_mode.items():
            assert tensor.steps(smhook.modes[mode]) == sorted(map(int, by_step))
            for step, by_worker in by_step.items():
                assert tensor.workers(int(step), smhook.modes[mode]) == list(by_worker)
                for worker, facts in by_worker.items():
                    assert_facts(tensor, (int(step), smhook.modes[mode], worker), facts)


def assert_facts(tensor, at, facts):
    assert list(tensor.shape(*at)) == facts["shape"]
    if "reductions" in facts:
        stored = tensor.reduction_values(*at)
        assert {"abs_" * is_abs + op: x for (op, is_abs), x in stored.items()} == facts[
            "reductions"
        ]
    if "values" in facts:
        assert tensor.value(*at).tolist() == facts["values"]
    if "sum" in facts:
        value = tensor.value(*at)
        assert (value.dtype.name, list(value.shape)) == (facts["dtype"], facts["shape"])
        assert tensor.dtype(*at) == facts["dtype"]
        total = value.sum(dtype=np.float64)
        assert math.isnan(total) if facts["sum"] == "nan" else math.isclose(total, facts["sum"])


def write_step(run, step, tensors, worker="worker_0", mode="TRAIN", shapes=None):
    data, payload = b"", []
    for name, value in tensors.items():
        array = np.asarray(value)
        event = Event(wall_time=1e9 + step, step=step)
        entry = event.summary.value.add(tag=name)
        entry.tensor.dtype, entry.tensor.tensor_content = (
            dtypes.CODES[array.dtype.name],
            array.tobytes(),
        )
        entry.tensor.tensor_shape.SetInParent()
        for size in array.shape:
            entry.tensor.tensor_shape.dim.add(size=size)
        for key, number in (("mode_step", step), ("mode", smhook.modes[mode].value)):
            entry.metadata.plugin_data.add(plugin_name=key, content=str(number).encode())
        body = event.SerializeToString()
        record = frames.head(len(body)) + body + struct.pack("<I", 0x062DC0B3)
        payload.append({"tensorname": name, "start_idx": len(data), "length": len(record)})
        data += record
    meta = {"mode": mode, "mode_step": step}
    if tensors:
        meta["event_file_name"] = f"events/{step:012}/{step:012}_{worker}.tfevents"
        put(run, meta["event_file_name"], data)
    listed = [{"tensorname": k, "originalname": k, "shape": x} for k, x in (shapes or {}).items()]
    index = {"meta": meta, "tensor_payload": payload, "shape_payload": listed}
    put(run, f"index/{step // 1000:09}/{step:012}_{worker}.json", json.dumps(index).encode())


def write_collections(run, workers):
    document = json.loads(next(sample("torch_full").glob("collections/*/*")).read_text())
    document["_meta"]["num_workers"] = workers
    for collection in document["collections"].values():
        collection["tensor_names"] = []
    put(run, "collections/000000000/worker_0_collections.json", json.dumps(document).encode())


def put(run, path, data=b""):
    place = Path(run) / path
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_bytes(data)
