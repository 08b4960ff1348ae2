import numpy as np
import pytest

import smhook
from smhook.exceptions import TensorUnavailableForStep
from smhook.reader.verification import verify
from smhook.storage import open_store
from tests.helpers import notices, saving_all
from tests.jobs import expected, train

CAP, SIZE = 300_000, 2000  # a step takes 16 kB


def size_of(run):
    return sum(open_store(run).sizes("").values())


def test_the_oldest_whole_tensors_go_and_the_numbers_stay(any_run):
    both = smhook.ReductionConfig(reductions=["min"], save_raw_tensor=True)
    with saving_all(any_run, max_bytes=CAP, reduction_config=both) as hook:
        for _ in range(6):
            train(hook, 10, size=SIZE)
            assert hook.flush() and size_of(any_run) <= CAP
    assert 0.75 * CAP < size_of(any_run) <= CAP
    trial = smhook.create_trial(any_run)
    tensor = trial.tensor("w")
    assert tensor.series("min").values.tolist() == trial.tensor("loss").steps() == list(range(60))
    kept = tensor.values()
    assert list(kept) == list(range(60 - len(kept), 60))
    np.testing.assert_array_equal(kept[59], expected(59, size=SIZE))
    with pytest.raises(TensorUnavailableForStep, match="max_bytes"):
        tensor.value(0)
    assert sum("reached max_bytes" in notice for notice in notices(trial)) == 1
    assert verify(open_store(any_run)).damage == []


def test_the_cap_covers_all_workers_and_earlier_attempts(out_dir, monkeypatch):
    # It lists what this process has imported, so its size would depend on the other tests.
    monkeypatch.setattr("smhook.job.environment._checksums", lambda *_: ())
    monkeypatch.setattr("smhook.job.environment._versions", lambda *_: ())
    for size, cap in ((3, None), (2, CAP)):
        for rank in range(size):
            place = {"rank": rank, "world_size": size, "save_all_workers": True}
            with saving_all(out_dir, max_bytes=cap, resume=True, **place) as hook:
                train(hook, 20, size=SIZE)
    assert size_of(out_dir) <= CAP
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("w").steps()[0] > 20 and trial.tensor("loss").steps() == list(range(40))
    assert all(39 in trial.tensor("w").values(worker=f"worker_{rank}") for rank in range(2))
    assert [bool(step.tensors) for step in trial.iter_steps()][::39] == [False, True]


def test_numbers_stay_even_beyond_the_cap(out_dir):
    with saving_all(out_dir, max_bytes=1000) as hook:
        train(hook, 30)
        assert hook.flush()
    trial = smhook.create_trial(out_dir)
    assert (trial.tensor("loss").steps(), trial.tensor("w").steps()) == (list(range(30)), [])
    assert any("alone exceed max_bytes" in notice for notice in notices(trial))
