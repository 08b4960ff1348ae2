import json
import pstats
import socket
import time
from pathlib import Path

import pytest

import smhook
from smhook.exceptions import ConfigError
from smhook.profiler.config import Window
from smhook.profiler.smdebug_config import parse_profiler_config
from tests.helpers import notices
from tests.profiler.helpers import Loop, windows

START, END = "tf_dataloader_start_flag.tmp", "tf_dataloader_end_flag.tmp"


class Tool:
    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def start(self, folder):
        if self.fails_at == "start":
            raise RuntimeError("no counters")
        self.file = Path(folder, "plugins", "host name.pb")

    def stop(self):
        if self.fails_at == "stop":
            raise RuntimeError("no counters")
        self.file.parent.mkdir()
        self.file.write_bytes(b"trace")


@pytest.fixture
def smdebug(tmp_path, monkeypatch):
    """Writes profilerconfig.json as SageMaker does, with each window in a string."""
    path = tmp_path / "profilerconfig.json"
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(path))
    monkeypatch.setattr("smhook.profiler.smdebug_config.POLL_SECS", 0)

    def write(top=None, **sections):
        parameters = {f"{key}ProfilingConfig": json.dumps(x) for key, x in sections.items()}
        parameters.setdefault("LocalPath", str(tmp_path / "Profiler"))
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"ProfilingParameters": parameters, **(top or {})}))
        draft.replace(path)

    return write


def start(out_dir, **arguments):
    loop = Loop(out_dir, **{"profile": None, **arguments})
    loop.profiler.detailed = Tool()
    return loop


def attachment(trial, ending):
    (note,) = trial.notes("profile_window")
    (name,) = [name for name in note.data["files"] if name.endswith(ending)]
    return trial.read_attachment(name, note.worker, note.attempt)


def test_a_window_by_steps_stores_its_tools_files(out_dir):
    trial = start(out_dir, profile={"detailed": {"start_step": 2, "num_steps": 3}}).run(7).close()
    assert windows(trial) == [("detailed", 2, 4)]
    assert trial.tensor("profile/in_window").steps() == [2, 3, 4]
    assert attachment(trial, "plugins/host_name.pb") == b"trace"


def test_a_window_by_time(out_dir, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    loop = start(out_dir, profile={"detailed": {"start_time": now[0] + 25, "duration_secs": 20}})
    for _ in range(8):
        loop.step()
        now[0] += 10
    assert windows(loop.close()) == [("detailed", 3, 4)]


def test_a_window_is_closed_with_the_run_and_one_in_the_past_is_reported(out_dir):
    profile = {"detailed": {"num_steps": 99}, "python": {"start_time": 5, "duration_secs": 1}}
    trial = start(out_dir, profile=profile).run(2).close()
    assert windows(trial) == [("detailed", 0, 1)]
    assert "The python profiling window was already over at step 0." in notices(trial)


def test_a_window_that_the_job_never_reached_is_reported(out_dir):
    trial = start(out_dir, profile={"detailed": {"start_step": 50}}).run(2).close()
    assert "The job ended before its detailed profiling window opened." in notices(trial)


def inside():
    time.sleep(0.03)


def outside():
    pass


@pytest.mark.parametrize("timer", ["total_time", "cpu_time", "off_cpu_time"])
def test_a_python_profile_covers_its_window_alone(out_dir, tmp_path, timer):
    loop = start(out_dir, profile={"python": {"start_step": 1, "timer": timer}})
    for work in (outside, inside, outside):
        with loop.hook.step():
            work()
    (tmp_path / "stats").write_bytes(attachment(loop.close(), "python_stats"))
    seconds = {key[2]: x[3] for key, x in pstats.Stats(str(tmp_path / "stats")).stats.items()}
    assert "outside" not in seconds
    assert (seconds["inside"] > 0.025) == (timer != "cpu_time")


@pytest.mark.parametrize("fails_at", ["start", "stop"])
def test_a_failing_tool_stops_neither_training_nor_capture(out_dir, fails_at):
    loop = start(out_dir, profile={"detailed": True, "python": True}, strict=False)
    loop.profiler.detailed = Tool(fails_at)
    for index in range(3):
        with loop.hook.step():
            loop.hook.record_loss(index)
    trial = loop.close()
    assert trial.tensor("loss").steps() == trial.tensor("profile/step").steps() == [0, 1, 2]
    assert windows(trial) == [("python", 0, 0)]
    assert sum("no counters" in each for each in notices(trial)) == 1


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (
            {"detailed": {"start_step": 1, "duration_secs": 2}},
            r"detailed.*start_step.*duration_secs",
        ),
        ({"python": {"num_steps": -1}}, r"profile\.python\.num_steps cannot be -1"),
        ({"python": {"duration_secs": -0.5}}, r"profile\.python\.duration_secs cannot be -0.5"),
        ({"python": {"start_time": 1700000000500}}, "start_time is in seconds"),
        ({"python": {"num_steps": 1.5}}, "num_steps must be a whole number"),
        ({"python": {"profiler": "cprofil"}}, "Did you mean 'cprofile'"),
        ({"detailed": {"timer": "cpu_time"}}, "no key 'timer'"),
        ({"detailed": 5}, r"profile\.detailed must be a table"),
        ({"detaled": {}}, "Did you mean 'detailed'"),
        ({"sample_secs": 0}, "sample_secs"),
        ({"dataloader": True}, "local_path"),
        ([1], "profile must be True, False or a table"),
    ],
)
def test_bad_settings_are_refused_by_key(out_dir, profile, message):
    with pytest.raises(ConfigError, match=message):
        smhook.BaseHook(out_dir, profile=profile)


def test_editing_the_hooks_file_turns_profiling_on_and_opens_a_window(out_dir, tmp_path):
    path = tmp_path / "smhook.toml"
    path.write_text("")
    loop = start(out_dir, config_file=path).run(3)
    path.write_text("[profile.detailed]\nnum_steps = 2\n")
    deadline = time.monotonic() + 60
    while not loop.profiler.on and time.monotonic() < deadline:
        time.sleep(0.05)
        loop.step()
    first = loop.recorder.step.global_step
    trial = loop.run(3).close()
    assert windows(trial) == [("detailed", first, first + 1)]
    assert trial.tensor("profile/step").steps() == list(range(first, first + 4))


# smdebug's profilerconfig.json


def test_sagemakers_spelling():
    config = parse_profiler_config(
        {
            "ProfilingIntervalInMilliseconds": 100,
            "ProfilingParameters": {
                "localpath": "/Data/MixedCase",
                "RotateMaxFileSizeInBytes": "10485760",
                "DetailedProfilingConfig": '{"StartStep": "0", }',
                "DataloaderProfilingConfig": "{}",
                "PythonProfilingConfig": "{'DurationInSeconds':2.5,'ProfilerName':'Pyinstrument'}",
            },
        }
    )
    assert (config.local_path, config.sample_secs) == ("/Data/MixedCase", 0.1)
    assert config.windows == {
        "detailed": Window(start_step=0),
        "python": Window(duration_secs=2.5, profiler="pyinstrument"),
    }


def test_a_window_is_never_evaluated(tmp_path):
    code = f"{{'StartStep': open({str(tmp_path / 'ran')!r}, 'w').close()}}"
    with pytest.raises(ConfigError, match="DetailedProfilingConfig"):
        parse_profiler_config({"ProfilingParameters": {"DetailedProfilingConfig": code}})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ({"StartStep": 1, "DurationInSeconds": 1}, r"\(StartStep\).*\(DurationInSeconds\)"),
        ({"NumSteps": -2}, r"profilerconfig\.json: DetailedProfilingConfig\.NumSteps"),
    ],
)
def test_its_mistakes_are_refused_by_its_own_keys(out_dir, smdebug, window, message):
    smdebug(Detailed=window)
    with pytest.raises(ConfigError, match=message):
        start(out_dir)


def test_it_is_followed_through_edits(out_dir, smdebug, tmp_path):
    loop = start(out_dir).run(2)
    smdebug(Detailed={"NumSteps": 2})
    loop.run(3)
    smdebug(Detailed={"NumSteps": 2}, Python={"StartStep": 6})
    loop.run(1)
    smdebug(Python={"NumSteps": -1})
    loop.run(2)
    smdebug({"DisableProfiler": True})
    trial = loop.run(2).close()

    assert windows(trial) == [("detailed", 2, 3), ("python", 6, 6)]
    assert trial.tensor("profile/step").steps() == list(range(2, 8))
    assert sum("NumSteps cannot be -1" in each for each in notices(trial)) == 1
    assert [note.data["from_step"] for note in trial.notes("settings")] == [2, 5, 8]
    copies = tmp_path / "Profiler/framework/other"
    assert len(list(copies.glob("detailed_profiling/*/000000002/*/plugins/*.pb"))) == 1
    assert len(list(copies.glob("cprofile/0-*/train-6-*_train-6-*/python_stats"))) == 1


def test_steps_between_two_looks_do_not_touch_it(out_dir, smdebug, monkeypatch):
    monkeypatch.setattr("smhook.profiler.smdebug_config.POLL_SECS", 3600)
    loop = start(out_dir).run(1)
    smdebug(Detailed={"NumSteps": 2})
    assert not loop.run(3).close().has_tensor("profile/step")


def test_profile_false_beats_it(out_dir, smdebug):
    smdebug(Detailed={"StartStep": 0})
    assert not start(out_dir, profile=False).run(1).profiler.on


def test_model_parallelism_is_checked_at_each_reload(out_dir, smdebug, monkeypatch, caplog):
    monkeypatch.setenv("SM_HPS", json.dumps({"mp_parameters": {"partitions": 2}}))
    smdebug(Detailed={"StartStep": 0}, Python={"StartStep": 0})
    loop = start(out_dir).run(2)
    smdebug(Detailed={"StartStep": 2})
    loop.run(2)
    assert caplog.text.count("Detailed profiling is off") == 2
    monkeypatch.setenv("SM_HPS", "{}")
    smdebug(Detailed={"StartStep": 4})
    assert windows(loop.run(2).close()) == [("python", 0, 0), ("detailed", 4, 4)]


def flags_after_each_step(loop, folder, steps):
    return [{x.name for x in folder.glob("*")} for _ in range(steps) if loop.run(1)]


def test_loader_flags_follow_the_window_and_a_later_one(out_dir, smdebug, tmp_path):
    smdebug(Dataloader={"StartStep": 1, "NumSteps": 2, "MetricsRegex": ".*"})
    loop, folder = start(out_dir), tmp_path / "Profiler" / socket.gethostname()
    assert flags_after_each_step(loop, folder, 4) == [set(), {START}, {START}, {START, END}]
    smdebug(Dataloader={"StartStep": 5})
    assert flags_after_each_step(loop, folder, 3) == [{START, END}, {START}, {START, END}]


def test_loader_flags_are_written_once_a_node(smdebug, tmp_path):
    (tmp_path / "resourceconfig.json").write_text('{"current_host": "algo-2"}')
    smdebug(Dataloader={"StartStep": 0})
    fast, slow = start(tmp_path / "a"), start(tmp_path / "b")
    time.sleep(0.02)  # a file's time is coarser than the clock
    fast.run(2)
    flags = [tmp_path / "Profiler/algo-2" / name for name in (START, END)]
    for flag in flags:
        flag.write_text("the first one's")
    assert not notices(slow.run(2).close())
    assert [flag.read_text() for flag in flags] == ["the first one's"] * 2


def test_a_flag_that_cannot_be_written_is_logged(out_dir, smdebug, tmp_path, caplog):
    (tmp_path / "Profiler").write_text("a file in the folder's place")
    smdebug(Dataloader={"StartStep": 0})
    trial = start(out_dir).run(3).close()
    assert f"{START} could not be written" in caplog.text
    assert f"{END} could not be written" in caplog.text
    assert trial.tensor("profile/step").steps() == [0, 1, 2]
