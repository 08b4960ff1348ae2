import gzip
import json

import numpy as np
import pytest

import smhook
from smhook.cli import main
from smhook.profiler import stored
from tests.helpers import run_cli
from tests.profiler.helpers import Loop

READ = {"id": 3, "name": "read", "cat": "POSIX", "pid": 10, "tid": 11, "ts": 1700000000000000}
PFW = [
    {"id": 1, "name": "HH", "cat": "dftracer", "ph": "M", "args": {"name": "node7", "value": 7}},
    {"id": 2, "name": "FH", "cat": "dftracer", "ph": "M", "args": {"name": "a.npz", "value": "f1"}},
    READ | {"dur": 250, "ph": "X", "args": {"hhash": 7, "fhash": "f1"}},
    READ | {"name": "close", "dur": 2, "ph": "X"},
]
LINES = "".join(json.dumps(record) + "\n" for record in PFW)


@pytest.fixture
def run(out_dir, clock):
    loop = Loop(out_dir, clock, profile={"python": {"start_step": 1}})
    batches = [[(stored.LOAD_BATCH, 1.8e9, 0.066, 4321, 0, 0.006)]]
    loop.profiler.sources.append(lambda: np.array(batches.pop()) if batches else np.empty((0, 6)))
    loop.run(30, data_wait=66).close()
    return out_dir


@pytest.fixture
def profile(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["profile", *map(str, arguments)])
        said = capsys.readouterr()
        return exit.value.code, said.out, said.err

    return call


def slices(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_json(run):
    done = run_cli("profile", run, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    wait = result["phases"]["data_wait"]
    assert (wait["median_ms"], wait["p95_ms"], wait["share"]) == pytest.approx((66, 66, 0.66))
    assert result["workers"]["worker_0"]["phases"] == result["phases"]
    assert "input-bound" in result["verdict"]
    assert [finding["rule"] for finding in result["findings"]] == ["dataloader"]


def test_text_and_the_windows_files(run, profile, tmp_path):
    status, text, _ = profile(run, "--windows", tmp_path / "files")
    rows = [line.split() for line in text.splitlines()]
    assert status == 0 and ["data_wait", "66.00", "66.00", "66.00", "66.0%"] in rows
    assert any(row[:3] == ["worker_0", "66.00", "10.00"] for row in rows)
    assert "Verdict: The job is input-bound" in text
    assert "function calls" in (tmp_path / "files/worker_0/python-1/python_stats.txt").read_text()


def test_the_trace_has_each_phase_at_its_time(run, profile, tmp_path):
    assert profile(run, "--trace", tmp_path / "t.json", "--steps", "3:25")[0] == 0
    events = slices(tmp_path / "t.json")
    steps = [event for event in events if event["name"] == "step"]
    assert [event["args"]["global_step"] for event in steps] == list(range(3, 25))
    start = smhook.create_trial(run).tensor("profile/start").value(3) * 1e6
    inside = [event for event in events if event["args"].get("global_step") == 3]
    assert [x["name"] for x in inside] == ["step", "data_wait", "forward", "backward", "optimizer"]
    assert [x["ts"] - start for x in inside] == pytest.approx([0, 0, 66e3, 76e3, 96e3], abs=2)
    assert [x["dur"] for x in inside] == pytest.approx([100e3, 66e3, 10e3, 20e3, 4e3], abs=2)


def test_pfw_is_a_line_for_each_event_and_merges_back(run, profile, tmp_path):
    assert profile(run, "--pfw", tmp_path / "a.pfw", "--trace", tmp_path / "a.json")[0] == 0
    first, *lines, last = (tmp_path / "a.pfw").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    assert (first, last) == ("[", "]")
    hosts = {record["args"]["value"] for record in records if record["name"] == "HH"}
    (batch,) = [record for record in records if record["name"] == "load_batch"]
    assert (batch["pid"], batch["ts"], batch["dur"]) == (4321, 1_800_000_000_000_000, 66_000)
    assert hosts == {batch["args"]["hhash"]}
    assert [record["id"] for record in records if record["pid"] == 4321] == [1, 2, 3, 4]

    profile(run, "--trace", tmp_path / "b.json", "--merge", tmp_path / "a.pfw")
    own, both = slices(tmp_path / "a.json"), slices(tmp_path / "b.json")
    assert [(x["name"], x["pid"], x["ts"]) for x in both] == 2 * [
        (x["name"], x["pid"], x["ts"]) for x in own
    ]
    assert not {x["tid"] for x in own} & {x["tid"] for x in both[len(own) :]}


@pytest.mark.parametrize(
    "data",
    [
        f"[\n{LINES}]".encode(),
        LINES.encode(),
        LINES.replace('"X"', '1, "type": 2').replace('"M"', "4").encode(),
        ("[\n" + LINES.replace('{"id', '   {"id').replace("\n", ",\r\n")).encode("utf-8-sig"),
        gzip.compress(f"[\n{LINES}".encode()),
        gzip.compress(LINES.encode())[:-8],
        f'[\n{LINES}{{"id":9,"name":"re'.encode(),
    ],
    ids=["whole", "no brackets", "version 2", "edited", "gzip", "gzip cut short", "killed"],
)
def test_merge(run, profile, tmp_path, data):
    for name in ("a.pfw", "b.pfw"):
        (tmp_path / name).write_bytes(data)
    files = (tmp_path / "a.pfw", tmp_path / "b.pfw")
    assert profile(run, "--merge", *files, "--trace", tmp_path / "t.json")[0] == 0
    merged = [event for event in slices(tmp_path / "t.json") if event["cat"] == "POSIX"]
    assert [(x["name"], x["pid"], x["tid"], x["ts"], x["dur"]) for x in merged] == 2 * [
        ("read", 10, 11, READ["ts"], 250),
        ("close", 10, 11, READ["ts"], 2),
    ]
    assert merged[0]["args"] == {"hostname": "node7", "fname": "a.npz"}


def test_bad_input_names_its_cause_and_spares_the_old_trace(run, profile, tmp_path):
    trace, notes = tmp_path / "out/t.json", tmp_path / "notes.txt"
    trace.parent.mkdir()
    trace.write_text("old")
    notes.write_text("not a trace")
    smhook.BaseHook(tmp_path / "plain").close()
    for arguments, cause in [
        ((run, "--trace", trace, "--merge", notes), "notes.txt is not a DFTracer trace: line 1"),
        ((run, "--trace", trace, "--merge", tmp_path / "no.pfw"), "no.pfw cannot be read"),
        ((run, "--merge", notes), "add --trace FILE"),
        ((run, "--trace", trace, "--steps", "9:3"), "--steps must be a range"),
        ((run, "--trace", tmp_path), "is a folder"),
        ((run, "--mode", "trian"), "Did you mean 'TRAIN'"),
        ((tmp_path / "plain",), "has no profile"),
    ]:
        status, _, errors = profile(*arguments)
        assert status == 2 and cause in errors.splitlines()[-1]
    assert [(path.name, path.read_text()) for path in trace.parent.iterdir()] == [("t.json", "old")]
