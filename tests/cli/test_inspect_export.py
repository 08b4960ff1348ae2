import csv
import json

import numpy as np
import pytest

import smhook
from tests.helpers import record, run_cli, saving_all
from tests.smdebug_runs import put, write_collections, write_step

HOSTILE = "=cmd()[bold]\x1b[31m"


@pytest.fixture
def run(out_dir):
    config = smhook.ReductionConfig(["max"], save_raw_tensor=True)
    with saving_all(out_dir, reduction_config=config, include_regex=["absent"]) as hook:
        for step in range(3):
            record(
                hook, {HOSTILE: np.full((2, 5), step, np.float32), "loss": [1, 0.5, np.nan][step]}
            )
    return out_dir


def test_inspect_as_text(run):
    result = run_cli("inspect", run)
    assert result.returncode == 0
    for expected in ("finished", "TRAIN steps: 3 saved, 0 to 2", "2x5", "'absent' matched no"):
        assert expected in result.stdout
    assert "=cmd()[bold]\\x1b[31m" in result.stdout and "\x1b" not in result.stdout


def test_inspect_as_json_tells_a_running_job(out_dir):
    with saving_all(out_dir, health=False) as hook:
        record(hook, {"w": np.zeros(4, np.int8)})
        hook.flush()
        summary = json.loads(run_cli("inspect", out_dir, "--json").stdout)
    assert summary["running"] is True
    (tensor,) = summary["tensors"]
    assert (tensor["dtype"], tensor["shape"], tensor["bytes"]) == ("int8", [4], 4)


@pytest.mark.parametrize("arguments", [("inspect", "nowhere"), ("export", "nowhere")])
def test_bad_input_is_one_line_and_status_2(tmp_path, arguments):
    result = run_cli(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_csv_holds_every_number_and_no_formula(run, tmp_path):
    assert run_cli("export", run, "--csv", tmp_path / "a.csv").returncode == 0
    with open(tmp_path / "a.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["value"] for row in rows if row["tensor"] == "loss"] == ["1.0", "0.5", "nan"]
    maxima = [row for row in rows if row["statistic"] == "max"]
    assert [row["value"] for row in maxima] == ["0.0", "1.0", "2.0"]
    assert maxima[0]["tensor"] == "'=cmd()[bold]\\x1b[31m"


def test_a_workers_name_stays_text(tmp_path):
    run = tmp_path / "run"
    write_collections(run, 1)
    put(run, "training_job_end.ts")
    write_step(run, 0, {"loss": np.float32(1)}, "=A1")
    assert ",'=A1,loss,value,1.0" in run_cli("export", run, "--csv", "-").stdout


def test_inspect_shows_the_step_that_raised(out_dir):
    batch = {"name": "0", "shape": [8, 3], "dtype": "float32", "device": "cpu"}
    place = {"mode": "TRAIN", "step": 0, "phase": "forward", "layer": "fc", "layer_type": "Linear"}
    with saving_all(out_dir) as hook:
        record(hook, {"loss": 1.0})
        hook.recorder.store_note(
            "last_step", exception="Boom", inputs=[batch], traceback=["a.py:3"], **place
        )
    assert run_cli("inspect", out_dir).stdout.splitlines()[-5:-2] == [
        "  Attempt 0, worker_0, TRAIN step 0, forward of fc (Linear): Boom",
        "    input 0: float32 [8, 3] on cpu",
        "    raised at a.py:3",
    ]
