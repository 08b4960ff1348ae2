import ml_dtypes
import numpy as np
import pytest

import smhook
from smhook.values import histograms
from smhook.values.info import Kind
from smhook.values.step import Note
from tests.helpers import record, saving_all


def test_they_are_rare_and_ever_rarer(out_dir):
    with smhook.BaseHook(out_dir, rules=False, strict=True) as hook:
        for number in range(7000):
            record(hook, {"w": np.arange(64.0) + number})
    found = smhook.create_trial(out_dir).tensor("w").histograms()
    assert list(found) == [0, 100, *range(500, 5501, 500), 6100, 6800]
    counts, edges = np.histogram(np.arange(64.0) + 500, histograms.BINS)
    assert found[500].counts.tolist() == counts.tolist()
    assert found[500].edges == pytest.approx(edges)


def test_a_sample_comes_to_every_column_and_leaves_out_what_is_not_finite(out_dir):
    tensors = {
        "columns": np.tile(np.arange(32, dtype=np.float16), (1024, 1)),
        "some": np.array([1, np.nan, np.inf, 3]),
        "constant": np.full(3, 7.0, ml_dtypes.bfloat16),
        "nans": np.full(3, np.nan),
        "empty": np.empty((0, 2)),
        "counter": np.arange(3),
    }
    with smhook.BaseHook(out_dir, rules=False, strict=True) as hook:
        record(hook, tensors, kind=Kind.GRADIENT)
        record(hook, {"output": np.ones(3)}, kind=Kind.OUTPUT)
    trial = smhook.create_trial(out_dir)
    found = {x: each[0] for x in [*tensors, "output"] if (each := trial.tensor(x).histograms())}
    assert list(found) == ["columns", "some", "constant"]
    assert set(found["columns"].counts) <= {15, 16}
    assert (found["some"].counts.sum(), *found["some"].edges[[0, -1]]) == (2, 1, 3)
    assert (found["constant"].counts.sum(), set(found["constant"].edges)) == (3, {7})


def test_a_whole_tensor_has_its_own_and_none_is_stored(out_dir):
    with saving_all(out_dir) as hook:
        for number in range(3):
            record(hook, {"w": np.array([0.0, number + 1])})
    trial = smhook.create_trial(out_dir)
    assert [x.edges[-1] for x in trial.tensor("w").histograms().values()] == [1, 2, 3]
    assert not trial.notes(histograms.NOTE)


def test_a_malformed_note_is_passed_over():
    sound = histograms.to_note(["w"], [np.arange(3.0)])
    notes = [Note(histograms.NOTE, x) for x in ({}, sound | {"counts": "AA=="}, sound)]
    assert [name for _, name, _ in histograms.from_notes(notes)] == ["w"]
