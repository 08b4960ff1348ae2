import datetime
import time

import numpy as np
import pytest

import smhook
from smhook.exceptions import ConfigError
from smhook.reader import tabular
from tests.helpers import notices, record


@pytest.mark.parametrize("selection", [{}, {"save_all": True}])
def test_each_scalar_keeps_the_time_that_it_was_given(out_dir, selection):
    began = time.time()
    with smhook.BaseHook(out_dir, strict=True, **selection) as hook:
        hook.save_scalar("early", 1, timestamp=np.float64(10.25))
        record(hook, {"loss": 1.0})
        hook.save_scalar("plain", 2)
        hook.save_scalar(
            "dated", 3, True, datetime.datetime(1970, 1, 2, tzinfo=datetime.timezone.utc)
        )
        hook.flush()
        hook.save_scalar("late", 4, timestamp=20)
    trial = smhook.create_trial(out_dir)
    given = {"scalar/early": 10.25, "scalar/dated": 86400, "scalar/late": 20}
    assert {name: trial.tensor(name).timestamp(0) for name in given} == given
    assert began <= trial.tensor("scalar/plain").timestamp(0) <= time.time()
    assert [trial.tensor(name).value(0) for name in given] == [1, 3, 4]
    assert trial.tensor("scalar/late").series().values.tolist() == [4]
    assert trial.tensor("scalar/late").reduction_values(0) == {}
    assert trial.tensor_names() == sorted(["loss", "scalar/plain", *given])
    (step,) = trial.iter_steps()
    assert {row[5]: row[3] for row in tabular.rows_of(step, 0) if row[3] < began} == given


def test_runs_do_not_differ_by_their_timestamps(tmp_path):
    for seconds in (1, 2):
        with smhook.BaseHook(tmp_path / str(seconds)) as hook, hook.step():
            hook.save_scalar("reward", 5, timestamp=seconds)
    assert smhook.diff(tmp_path / "1", tmp_path / "2").differences == []


@pytest.mark.parametrize(
    "bad", ["today", float("nan"), -1, 1.7e12, 10**400, True, [1]], ids=lambda x: repr(x)[:9]
)
def test_a_bad_timestamp_is_reported_and_costs_only_itself(tmp_path, bad):
    began = time.time()
    with smhook.BaseHook(tmp_path / "a") as hook:
        for _ in range(2):
            with hook.step():
                hook.save_scalar("reward", 5, timestamp=bad)
    trial = smhook.create_trial(tmp_path / "a")
    (notice,) = notices(trial)
    assert "seconds since 1970" in notice and repr(bad) in notice
    assert trial.tensor("scalar/reward").timestamp(1) >= began
    strict = smhook.BaseHook(tmp_path / "b", strict=True)
    with pytest.raises(ConfigError, match="timestamp of scalar/reward"), strict:
        strict.save_scalar("reward", 5, timestamp=bad)
