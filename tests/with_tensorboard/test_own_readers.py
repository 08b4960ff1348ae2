"""TensorBoard's own code reads the event files and the export."""

import json
import pathlib
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.errors import OutOfRangeError
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
from tensorboard.util.tensor_util import make_ndarray

import smhook
from tests.helpers import call_cli, record, run_cli, saving_all
from tests.profiler.helpers import Loop
from tests.report import runs
from tests.smdebug_runs import put, write_collections, write_step

EVAL = smhook.modes.EVAL
AWKWARD = {
    "nans": np.full(4, np.nan),
    "some_infinite": np.array([1.0, np.inf, 2.0, -np.inf]),
    "empty": np.empty(0),
    "constant": np.full(5, 7, np.int8),
    "single": np.array([1.5]),
    "vast": np.array([-1.7e308, 1.7e308]),
}


def train(hook):
    with hook:
        for step in range(3):
            record(
                hook,
                {
                    "w": np.arange(6, dtype=np.float32).reshape(2, 3) + step,
                    "loss": step / 2,
                    **AWKWARD,
                },
            )


def events_in(path):
    reader = PyRecordReader_New(str(path))
    while True:
        try:
            reader.GetNext()
        except OutOfRangeError:
            return
        yield Event.FromString(reader.record())


def test_its_record_reader_reads_every_event_file(out_dir):
    train(saving_all(out_dir))
    values = {
        (value.tag, event.step): make_ndarray(value.tensor)
        for path in pathlib.Path(out_dir).rglob("*.tfrecord")
        for event in events_in(path)
        for value in event.summary.value
    }
    assert values["w", 2].tolist() == [[2, 3, 4], [5, 6, 7]]
    assert ("smhook/step", 2) in values


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:tensorboard")
@pytest.mark.parametrize("how", ["live", "live, elsewhere", "afterwards"])
def test_its_loader_reads_the_export(out_dir, tmp_path, how):
    board = pathlib.Path(out_dir, "tensorboard") if how == "live" else tmp_path / "board"
    elsewhere = board if how == "live, elsewhere" else None
    train(
        saving_all(
            out_dir, export_tensorboard=how != "afterwards", tensorboard_dir=elsewhere, strict=True
        )
    )
    if how == "afterwards":
        assert run_cli("export", out_dir, "--tensorboard", board).returncode == 0
    loaded = EventAccumulator(str(board / "TRAIN"), size_guidance={"histograms": 0}).Reload()
    assert [(event.step, event.value) for event in loaded.Scalars("loss")] == [
        (0, 0),
        (1, 0.5),
        (2, 1),
    ]
    histograms = {
        tag: loaded.Histograms(tag)[-1].histogram_value for tag in loaded.Tags()["histograms"]
    }
    counts = {tag: sum(histogram.bucket) for tag, histogram in histograms.items()}
    assert counts == {"w": 6, "some_infinite": 2, "constant": 5, "single": 1, "vast": 2}
    assert (histograms["w"].min, histograms["w"].max, histograms["w"].sum) == (2, 7, 27)
    assert loaded.Scalars("nans/non_finite")[0].value == 4
    np.testing.assert_array_equal(
        smhook.create_trial(out_dir).tensor("nans").value(0), AWKWARD["nans"]
    )


def test_a_large_tensor_and_workers_that_are_devices(tmp_path):
    run, workers = tmp_path / "run", ["_replica-0_device-GPU-0", "_.._.._1"]
    large = np.append(np.arange(200_000.0), np.nan)
    write_collections(run, 2)
    put(run, "training_job_end.ts")
    for worker in workers:
        write_step(run, 0, {"w": large}, worker)
    assert run_cli("export", run, "--tensorboard", tmp_path / "board").returncode == 0
    folders = list((tmp_path / "board/TRAIN").iterdir())
    assert len(folders) == 2
    (event,) = EventAccumulator(str(folders[0])).Reload().Histograms("w")
    found = event.histogram_value
    assert (found.min, found.max, found.sum) == (0, 199_999, np.nansum(large))
    assert found.bucket == [200_000 / 64] * 64


@pytest.mark.parametrize("is_live", [True, False])
def test_a_scalar_is_exported_at_its_timestamp_beside_health(out_dir, is_live):
    board, began = pathlib.Path(out_dir, "tensorboard"), time.time()
    with saving_all(out_dir, every=100, export_tensorboard=is_live, strict=True) as hook:
        for step in range(2):
            record(hook, {"loss": 1.0})
            hook.save_scalar("reward", step, timestamp=1000.5 + step)
    if not is_live:
        assert run_cli("export", out_dir, "--tensorboard", board).returncode == 0
    loaded = EventAccumulator(str(board / "TRAIN")).Reload()
    assert set(loaded.Tags()["scalars"]) == {"loss", "scalar/reward"}
    assert [x.wall_time for x in loaded.Scalars("scalar/reward")] == [1000.5, 1001.5]
    assert [x.wall_time >= began for x in loaded.Scalars("loss")] == [True, True]


def test_steps_with_only_timings_are_exported(out_dir, tmp_path):
    board = tmp_path / "board"
    trial = Loop(out_dir, export_tensorboard=True, tensorboard_dir=board).run(300).close()
    exported = EventAccumulator(str(board / "TRAIN")).Reload().Scalars("profile/step")
    stored = trial.tensor("profile/step").series().values
    assert [each.step for each in exported] == list(range(300))
    assert [each.value for each in exported] == pytest.approx(stored.tolist())


def loaded_from(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def points(loaded, tag):
    return [(event.step, event.value) for event in loaded.Scalars(tag)]


@pytest.mark.parametrize("is_live", [True, False])
def test_by_default_it_gets_what_a_person_reads(out_dir, capsys, is_live):
    board = pathlib.Path(out_dir, "tensorboard")
    with smhook.BaseHook(out_dir, export_tensorboard=is_live, strict=True) as hook:
        entries = runs.declare(hook, ["fc"])
        runs.step(hook, 9.0, mode=EVAL)
        for number in range(6):
            opened = runs.step(hook, np.nan if number == 5 else 1.0)
            opened.capture(entries, [x * np.array([3.0, 4.0]) for x in (2, 1, 0.5, 1)])
            opened.probe("probe/dead/relu", 0.25)
            opened.probe("probe/batch/rows", 8)
            for loss in (1.0, 2.0 + number) if number % 3 == 2 else ():
                runs.step(hook, loss, mode=EVAL)
    if not is_live:
        assert call_cli(capsys, "export", out_dir, "--tensorboard", board).returncode == 0
    trained = loaded_from(board / "TRAIN")
    assert {tag: points(trained, tag)[0][1] for tag in trained.Tags()["scalars"]} == {
        "loss": 1,
        "weight_norm/fc": 10,
        "gradient_norm/fc": 5,
        "update_ratio/fc": 0.25,
        "dead_units/relu": 0.25,
    }
    assert set(trained.Tags()["histograms"]) == {"fc", "gradient/fc"}
    found = trained.Histograms("fc")[0].histogram_value
    assert (found.min, found.max, found.num, sum(found.bucket)) == (6, 8, 2, 2)
    assert points(loaded_from(board / "EVAL"), "loss") == [(0, 9), (2, 2.5), (5, 4)]
    (text,) = trained.Tensors("findings/exploding_tensor")
    assert text.step == 5 and b"Try: " in make_ndarray(text.tensor_proto).item()
    assert trained.SummaryMetadata("findings/exploding_tensor").plugin_data.plugin_name == "text"


def test_a_pattern_or_a_selection_adds_statistics(tmp_path, capsys):
    default = runs.with_losses(tmp_path / "default", [1.0], ["fc"])
    call_cli(capsys, "export", default, "--tensorboard", tmp_path / "a", "--also", "^output/")
    tags = loaded_from(tmp_path / "a/TRAIN").Tags()["scalars"]
    assert "output/fc/std" in tags and "fc/std" not in tags
    config = smhook.ReductionConfig(["max"])
    with saving_all(tmp_path / "b", reduction_config=config, export_tensorboard=True) as hook:
        record(hook, {"w": np.ones(3)})
    tags = loaded_from(tmp_path / "b/tensorboard/TRAIN").Tags()["scalars"]
    assert "w/max" in tags and "w/std" not in tags


def test_a_job_that_only_evaluates_keeps_its_steps(out_dir):
    with smhook.BaseHook(out_dir, export_tensorboard=True) as hook:
        for number in range(1005):
            runs.step(hook, float(number), mode=EVAL)
    found = points(loaded_from(pathlib.Path(out_dir, "tensorboard/EVAL")), "loss")
    assert found == [(number, number) for number in range(1005)]


def test_with_the_table_on_standard_output_the_json_goes_beside_it(out_dir, tmp_path, capsys):
    runs.with_losses(out_dir, [1.0, 0.5])
    result = call_cli(
        capsys, "export", out_dir, "--tensorboard", tmp_path / "a", "--csv", "-", "--json"
    )
    assert result.stdout.splitlines()[1].endswith("loss,value,1.0,0,,loss")
    assert json.loads(result.stderr) == {
        "tensorboard": str(tmp_path / "a"),
        "steps": 2,
        "csv": "-",
        "rows": 2,
    }
