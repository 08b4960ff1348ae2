import json
from dataclasses import replace

import numpy as np
import pytest

import smhook
from smhook import BaseHook, SaveConfig, modes
from smhook.adapter import current_hook
from smhook.config import sources
from smhook.config.sources import resolve_settings
from smhook.exceptions import ConfigError
from smhook.values.info import Kind
from tests.smdebug_runs import SAMPLES

PYTORCH_FILE = SAMPLES / "configs" / "debughookconfig_pytorch.json"
PYTORCH_AS_TOML = """
out_dir = "debug-output/tensors"
save_all_workers = true
save_interval = 100
train.save_interval = 50
[eval]
save_interval = 10
[collections.losses.train]
save_interval = 5
[collections.weights]
[collections.gradients]
start_step = 20
end_step = 2000
save_steps = [1, 2, 3]
save_histogram = false
[collections.relu_activations]
include_regex = ["relu_output", "gelu_output"]
reductions = ["mean", "variance", "abs_max", "l2", "abs_l1"]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "SAGEMAKER_CONFIG_DIR", str(tmp_path))


@pytest.fixture
def write(tmp_path):
    def write(content, name=None):
        is_toml = isinstance(content, str)
        path = tmp_path / (name or ("smhook.toml" if is_toml else "hook.json"))
        path.write_text(content if is_toml else json.dumps(content))
        return path

    return write


def meaning(path):
    settings = resolve_settings({"config_file": path})
    collections = [vars(each) for each in settings.collections]
    return replace(settings, collections=(), config_file=None, in_file={}), collections


def interval(hook, collection, mode):
    return hook.recorder.selection.schedule(collection, mode).save_interval


def test_the_sample_saves_exactly_the_steps_that_it_describes(monkeypatch):
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(PYTORCH_FILE))
    kinds = {"loss": Kind.LOSS, "w": Kind.WEIGHT, "g": Kind.GRADIENT, "relu_output_0": Kind.OUTPUT}
    with BaseHook.create_from_json_file() as hook:
        entries = [hook.recorder.declare(name, kind) for name, kind in kinds.items()]
        for mode, count in ((modes.TRAIN, 2101), (modes.EVAL, 31)):
            for _ in range(count):
                hook.recorder.begin_step(mode).capture(entries, [np.array([-3.0])] * 4)
    trial = smhook.create_trial("debug-output/tensors")
    saved = {x: [trial.tensor(x).steps(mode) for mode in (modes.TRAIN, modes.EVAL)] for x in kinds}
    assert saved == {
        "loss": [list(range(0, 2101, 5)), [0, 10, 20, 30]],
        "w": [list(range(0, 2101, 50)), [0, 10, 20, 30]],
        "g": [[1, 2, 3, *range(50, 2000, 50)], [1, 2, 3, 20, 30]],
        "relu_output_0": [list(range(0, 2101, 50)), [0, 10, 20, 30]],
    }
    assert trial.tensor("relu_output_0").reduction_values(0) == {
        ("mean", False): -3,
        ("variance", False): 0,
        ("l2", False): 3,
        ("max", True): 3,
        ("l1", True): 3,
    }
    assert not trial.collection("gradients").save_histogram


def test_toml_says_the_same(write):
    assert meaning(write(PYTORCH_AS_TOML)) == meaning(PYTORCH_FILE)


def test_values_quoted_or_not_mean_the_same(write):
    quoted = {"save_steps": "1, 2", "save_all": "True", "end_step": "9", "reductions": "min, max"}
    plain = {
        "save_steps": [1, "2"],
        "save_all": True,
        "end_step": 9.0,
        "reductions": ["min", "max"],
    }
    first = meaning(write({"HookParameters": quoted, "CollectionConfigurations": None}))
    assert first == meaning(
        write({"HookParameters": plain | {"start_step": None}, "LocalPath": None})
    )
    assert (first[0].out_dir, first[0].save_all) == ("/opt/ml/output/tensors", True)


def test_precedence_within_a_file(write):
    hook = BaseHook.create_from_json_file(
        write("""
        out_dir = "run"
        save_interval = 1
        eval.save_interval = 2
        collections.biases = {}
        collections.weights = {save_interval = 3, "predict.save_interval" = 4}
        """)
    )
    assert [interval(hook, "biases", mode) for mode in modes] == [1, 2, 1, 1]
    assert [interval(hook, "weights", mode) for mode in modes] == [3, 3, 4, 3]


def test_arguments_beat_the_environment_which_beats_the_file(write, monkeypatch, tmp_path):
    text = 'out_dir = "file"\ntrain.save_interval = 1\nstrict = true\nsave_all_workers = true'
    monkeypatch.setenv("SMHOOK_CONFIG", str(write(text)))
    hook = BaseHook()
    assert (hook.out_dir, interval(hook, "losses", modes.TRAIN)) == (str(tmp_path / "file"), 1)
    for name, value in {"OUT_DIR": "env", "SAVE_INTERVAL": "2", "INCLUDE_WORKERS": "one"}.items():
        monkeypatch.setenv(f"SMHOOK_{name}", value)
    hook = BaseHook()
    assert (hook.out_dir, interval(hook, "losses", modes.TRAIN)) == (str(tmp_path / "env"), 2)
    assert hook.recorder.settings.strict and not hook.recorder.settings.save_all_workers
    hook = BaseHook("argument", save_config=SaveConfig(save_interval=3), strict=False)
    assert (hook.out_dir, interval(hook, "losses", modes.TRAIN)) == (str(tmp_path / "argument"), 3)
    assert not hook.recorder.settings.strict


def test_what_a_file_states_is_plain_and_the_same_in_any_folder(write):
    text = 'out_dir = "a"\nspool_dir = "b"\nflush_secs = ".5"\ncollections.c.tensor_names = "d"'
    assert resolve_settings({"config_file": write(text)}).in_file == {
        "out_dir": "a",
        "spool_dir": "b",
        "flush_secs": 0.5,
        "collections.c.tensor_names": ["d"],
        "include_collections": ["c"],
    }


def test_switching_the_profiler_on_keeps_the_files_table(write, monkeypatch):
    given = {"out_dir": "run", "config_file": write("[profile]\nsample_secs = 2")}
    assert resolve_settings(given | {"profile": True}).profile == {"sample_secs": 2}
    for text, profile in (("1", {"sample_secs": 2}), ("0", False)):
        monkeypatch.setenv("SMHOOK_PROFILE", text)
        assert resolve_settings(given).profile == profile


def test_sagemakers_folder_serves_only_a_hook_without_an_out_dir(write, tmp_path):
    write({"LocalPath": "run", "HookParameters": {"save_all": "true"}}, "debughookconfig.json")
    write({"LocalPath": "board", "S3OutputPath": "s3://b/p"}, "tensorboardoutputconfig.json")
    found, own = resolve_settings({}), resolve_settings({"out_dir": "mine"})
    assert (found.save_all, found.export_tensorboard) == (True, True)
    assert found.tensorboard_dir == str(tmp_path / "board")
    assert (own.save_all, own.export_tensorboard) == (False, False)


def test_the_tensorboard_file_can_be_named(write, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBOARD_CONFIG_FILE_PATH", str(write({"LocalPath": "board"})))
    assert resolve_settings({"out_dir": "run"}).tensorboard_dir == str(tmp_path / "board")


def listing(**collection):
    return {"LocalPath": "run", "CollectionConfigurations": [collection]}


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ({"LocalPth": "a"}, ["LocalPth", "'LocalPath'"]),
        ({"HookParameters": {"save_intervall": "1"}}, ["save_intervall", "'save_interval'"]),
        ({"HookParameters": {"trian.end_step": "1"}}, ["trian.end_step", "'train.end_step'"]),
        ({"HookParameters": {"save_interval": "0"}}, ["HookParameters.save_interval", "is 1"]),
        ({"HookParameters": {"save_interval": "1,000"}}, ["save_interval", "'1,000'"]),
        ({"HookParameters": {"save_interval": True}}, ["save_interval", "number"]),
        ({"HookParameters": {"save_all": "ture"}}, ["save_all", "'true'"]),
        ({"HookParameters": {"include_workers": "al"}}, ["include_workers", "'all'"]),
        ({"HookParameters": {"reductions": "maen"}}, ["reductions", "'mean'"]),
        ({"HookParameters": {"include_regex": "*relu"}}, ["include_regex", "'.*relu'"]),
        ({"HookParameters": {"save_histogram": "true"}}, ["save_histogram", "a collection"]),
        ({"HookParameters": [1]}, ["HookParameters", "table"]),
        (listing(CollectionName="wieghts"), ["wieghts", "'weights'"]),
        (listing(CollectionNam="weights"), ["'CollectionNam'", "'CollectionName'"]),
        (listing(CollectionParameters={}), ["CollectionName"]),
        (listing(CollectionName=" "), ["CollectionName"]),
        ("[collections.a]\nstart_step = 5\nend_step = 2", ["collections.a.end_step", "is 5"]),
        ('on_finding = "halt"', ["on_finding", "halt"]),
        ("max_overhead = 5", ["max_overhead", "0.02"]),
        ('out_dir = "a"\nrank = 1', ["rank", "world_size"]),
        ('out_dir = "a"\nLocalPath = "b"', ["out_dir", "twice"]),
        ("strict = true", ["out_dir"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_is_valid(write, content, parts):
    path = write(content)
    with pytest.raises(ConfigError) as caught:
        BaseHook.create_from_json_file(path)
    assert [part for part in (str(path), *parts) if part not in str(caught.value)] == []


def test_mistakes_in_the_environment(monkeypatch, caplog):
    monkeypatch.setenv("SMHOOK_SAVE_INTERVALL", "1")
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", "absent.json")
    with pytest.raises(ConfigError, match=r"out_dir.*absent\.json"):
        BaseHook.create_from_json_file()
    assert "Did you mean SMHOOK_SAVE_INTERVAL?" in caplog.text
    for variable in ("SMHOOK_CONFIG", "SMHOOK_FLUSH_SECS"):
        monkeypatch.delenv("SMHOOK_CONFIG", raising=False)
        monkeypatch.setenv(variable, "soon")
        with pytest.raises(ConfigError, match="soon"):
            BaseHook("run")
    assert "SMHOOK_CONFIG" not in caplog.text and "SMHOOK_FLUSH_SECS" not in caplog.text


def test_get_hook_gives_one_hook_while_it_is_open(write, monkeypatch):
    assert current_hook(BaseHook, None, True) is None
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(write({"LocalPath": "run"})))
    assert current_hook(BaseHook, None, False) is None
    hook = current_hook(BaseHook, None, True)
    assert current_hook(BaseHook, None, False) is hook is not None
    hook.close()
    own = BaseHook("other")
    assert current_hook(BaseHook, None, True) is own
    monkeypatch.setenv("USE_SMDEBUG", "0")
    off = current_hook(BaseHook, None, True)
    assert not off.recorder.active and current_hook(BaseHook, None, True) is off
