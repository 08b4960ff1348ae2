"""Cut, flipped and lying bytes: what the reader gives, and what `smhook verify` says."""

import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import smhook
from smhook.exceptions import DamagedData
from smhook.format import events, frames, records
from smhook.format.event_pb2 import Event
from smhook.format.index import ROW, Index
from smhook.reader.verification import verify
from smhook.storage import open_store
from tests.helpers import run_cli, saving_all
from tests.jobs import assert_holds, expected, train
from tests.smdebug_runs import copy_of

STEPS = 4


class Files:
    def __init__(self, out_dir):
        self.run = out_dir
        (self.steps,) = Path(out_dir).glob("steps/*/*.tfrecord")
        (self.index,) = Path(out_dir).glob("steps/*/*.index")
        (self.tensors,) = Path(out_dir).glob("tensors/*/*.tfrecord")
        self.rows = np.frombuffer(Index.decode(self.index.read_bytes()).rows, ROW)

    def span(self, step):
        return range(
            self.rows["offset"][step], self.rows["offset"][step] + self.rows["length"][step]
        )

    def faults(self, **options):
        return [(x.file, x.offset) for x in verify(open_store(self.run), **options).damage]


@pytest.fixture
def files(out_dir):
    both = smhook.ReductionConfig(reductions=["max"], save_raw_tensor=True)
    with saving_all(out_dir, reduction_config=both, rules=[]) as hook:
        train(hook, STEPS)
    return Files(out_dir)


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 0x40]) + data[place + 1 :]


@pytest.mark.parametrize("keep_index", [False, True])
def test_a_record_cut_at_any_byte_loads_once_it_is_complete(files, keep_index):
    data, last = files.steps.read_bytes(), files.span(STEPS - 1)
    if not keep_index:
        files.index.unlink()
    for size in last:
        files.steps.write_bytes(data[:size])
        trial = smhook.create_trial(files.run)
        assert (trial.steps(), trial.damage) == (list(range(STEPS - 1)), [])
        assert files.faults() == ([(str(files.steps), last.start)] if keep_index else [])
        files.steps.write_bytes(data)
        np.testing.assert_array_equal(trial.tensor("w").value(STEPS - 1), expected(STEPS - 1))


@pytest.mark.parametrize("keep_index", [False, True])
def test_any_flipped_byte_of_a_step_record_costs_that_record_alone(files, keep_index):
    data, span = files.steps.read_bytes(), files.span(1)
    if not keep_index:
        files.index.unlink()
    for place in span:
        files.steps.write_bytes(flipped(data, place))
        trial = smhook.create_trial(files.run)
        series = trial.tensor("w").series("max")
        assert series.values.tolist() == [expected(step).max() for step in series.steps]
        assert {0, 2, 3} <= set(series.steps.tolist())
        assert [step.global_step for step in trial.iter_steps()] == [0, 2, 3]
        (message,) = trial.damage
        assert f"{files.steps} at offset {span.start}" in message
        assert files.faults() == [(str(files.steps), span.start)]


def test_a_damaged_record_raises_when_it_alone_is_asked_for(files):
    files.steps.write_bytes(flipped(files.steps.read_bytes(), files.span(2)[-9]))
    with pytest.raises(DamagedData, match=f"offset {files.span(2).start}"):
        smhook.create_trial(files.run).tensor("w").reduction_value(2, "max")


def test_a_flipped_byte_anywhere_else_in_the_step_stream_costs_no_step(files):
    data = files.steps.read_bytes()
    files.index.unlink()
    in_steps = {place for step in range(STEPS) for place in files.span(step)}
    for place in sorted(set(range(0, len(data), 37)) - in_steps):
        files.steps.write_bytes(flipped(data, place))
        trial = smhook.create_trial(files.run)
        assert trial.tensor("w").steps() == list(range(STEPS))
        assert len(trial.damage) == 1


def test_a_tensor_with_any_flipped_byte_raises_and_the_others_read(files):
    data = files.tensors.read_bytes()
    (_, (start, end, _), *_) = frames.scan(data)
    tensor = smhook.create_trial(files.run).tensor("w")
    for place in range(start, end):
        files.tensors.write_bytes(flipped(data, place))
        with pytest.raises(DamagedData, match=f"{files.tensors} at offset {start}"):
            tensor.value(1)
        np.testing.assert_array_equal(tensor.value(2), expected(2))
        assert files.faults() == [(str(files.tensors), start)]


def test_a_missing_tensor_file_is_damage(files):
    files.tensors.unlink()
    assert files.faults() == [(str(files.tensors), 0)]


def test_a_tensor_that_no_step_points_at_is_checked_too(files):
    data = files.tensors.read_bytes()
    orphan = frames.frame(b"\x09 never committed")
    files.tensors.write_bytes(data + orphan + orphan[:-3])
    assert files.faults() == []
    files.tensors.write_bytes(data + flipped(orphan, 20))
    assert files.faults() == [(str(files.tensors), len(data))]


def lying_index(files):
    index = Index.decode(files.index.read_bytes())
    index.scalars[:8] = struct.pack("<d", 7.0)
    return index.encode()


@pytest.mark.parametrize(
    "harm", [lambda files: b"", lambda files: flipped(files.index.read_bytes(), 99), lying_index]
)
def test_repair_rebuilds_a_damaged_index(files, harm):
    good = files.index.read_bytes()
    files.index.write_bytes(harm(files))
    assert_holds(files.run, STEPS)
    assert files.faults() == [(str(files.index), 0)]
    assert files.faults(repair=True) == []
    assert files.index.read_bytes() == good


def test_repair_keeps_damage_on_record(files):
    files.index.unlink()
    data = flipped(files.steps.read_bytes(), files.span(1)[30])
    files.steps.write_bytes(data)
    assert files.faults(repair=True) == files.faults() == [(str(files.steps), files.span(1).start)]
    assert files.index.exists() and files.steps.read_bytes() == data
    assert len(smhook.create_trial(files.run).damage) == 1


def test_a_lost_segment_in_the_middle_leaves_the_others(files):
    data, lost = files.steps.read_bytes(), files.span(1)
    files.steps.write_bytes(data[: lost.start])
    files.steps.with_name(f"{lost.stop:016}.tfrecord").write_bytes(data[lost.stop :])
    assert smhook.create_trial(files.run).steps() == [0, 2, 3]
    assert files.faults() == [(str(files.steps), lost.start)]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [2**62, 2**31, 250, 3])
def test_a_length_that_lies_costs_one_record_and_no_memory(files, length):
    data, span = files.steps.read_bytes(), files.span(1)
    files.index.unlink()
    files.steps.write_bytes(data[: span.start] + frames.head(length) + data[span.start + 12 :])
    assert peak_bytes(lambda: smhook.create_trial(files.run)) < 10**7
    assert smhook.create_trial(files.run).steps() == [0, 2, 3]
    assert files.faults() == [(str(files.steps), span.start)]


@pytest.mark.parametrize("shape", [(2**40,), (2**31, 2**31), (-1,), (7,)])
def test_a_shape_that_lies_is_refused(shape):
    event = Event.FromString(b"".join(events.encode_tensor(b"", "w", np.ones(8)))[12:-4])
    tensor = event.summary.value[0].tensor
    del tensor.tensor_shape.dim[:]
    for size in shape:
        tensor.tensor_shape.dim.add(size=size)

    def decode():
        with pytest.raises(ValueError, match="shape"):
            events.decode_tensor([tensor])

    assert peak_bytes(decode) < 10**6


@pytest.mark.parametrize("location", [(0, 0, 2**60), (0, -5, 9), (0, 2**62, 2**62), (0, 9, -1)])
def test_a_location_that_lies_is_refused(files, location):
    index = Index.decode(files.index.read_bytes())
    index.locations[: records.LOCATION.size] = records.LOCATION.pack(*location)
    files.index.write_bytes(index.encode())
    with pytest.raises(DamagedData):
        smhook.create_trial(files.run).tensor("w").value(0)


def test_the_command(any_run):
    with saving_all(any_run) as hook:
        train(hook, 3)
    store = open_store(any_run)
    (index,) = (path for path in store.sizes("steps") if path.endswith(".index"))
    (tensors,) = store.sizes("tensors")
    store.delete([index, "run.json"])
    mended = run_cli("verify", any_run, "--repair")
    assert mended.returncode == 0 and "3 whole tensors" in mended.stdout
    assert store.exists(index) and store.exists("run.json")
    store.put(tensors, flipped(store.read(tensors), 50))
    result = run_cli("verify", any_run, "--json")
    (fault,) = json.loads(result.stdout)["damage"]
    assert (result.returncode, fault["file"], fault["offset"]) == (1, store.url_of(tensors), 0)


def test_the_command_names_a_missing_run(out_dir):
    result = run_cli("verify", out_dir)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and out_dir in result.stderr


def test_the_command_checks_a_run_that_smdebug_wrote(tmp_path):
    run = copy_of("torch_killed", tmp_path)
    assert verify(open_store(run)).damage == []
    file = min(run.glob("events/*/*.tfevents"))
    file.write_bytes(file.read_bytes()[:-9])
    result = run_cli("verify", run)
    assert result.returncode == 1 and file.name in result.stdout
