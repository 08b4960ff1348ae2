import inspect
from pathlib import Path

import numpy as np
import pytest

from smhook import BaseHook, Collection, ReductionConfig, SaveConfig, SaveConfigMode, modes
from smhook.config.checks import field_types
from smhook.config.schedule import Schedule
from smhook.config.settings import EDITABLE, NO_KEY, Arguments, marked
from smhook.config.sources import resolve_settings
from smhook.exceptions import ConfigError
from tests.helpers import record


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"include_regex": ["*weight"]}, r"include_regex: '\*weight'.*'\.\*weight'"),
        ({"include_regex": [3]}, "include_regex must be a string"),
        ({"include_collections": ["wieghts"]}, "include_collections: 'wieghts'.*'weights'"),
        ({"include_workers": "al"}, "include_workers.*'all'"),
        ({"save_config": 100}, "save_config must be a SaveConfig"),
        ({"reduction_config": ["mean"]}, "reduction_config must be a ReductionConfig"),
        ({"flush_secs": 0}, "flush_secs"),
        ({"flush_secs": float("inf")}, "flush_secs"),
        ({"queue_bytes": "1GB"}, "queue_bytes"),
        ({"max_overhead": 2}, "max_overhead.*0.02"),
        ({"on_finding": "halt"}, "on_finding"),
        ({"incidents": "ful"}, "incidents.*'full'"),
        ({"chief_worker": "chief"}, "chief_worker"),
        ({"rank": 2, "world_size": 2}, "rank cannot be 2"),
        ({"rank": 0}, "rank and world_size"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_made(tmp_path, arguments, said):
    with pytest.raises(ConfigError, match=said):
        BaseHook(tmp_path / "run", **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: SaveConfig(save_interval=0), "save_interval cannot be 0.*is 1"),
        (lambda: SaveConfig(save_interval=2.5), "save_interval must be a whole number"),
        (lambda: SaveConfig(start_step=5, end_step=2), "end_step"),
        (lambda: SaveConfig(save_steps=3), "save_steps must be a list"),
        (lambda: SaveConfig(save_steps=[2, -1]), "save_steps cannot be -1"),
        (lambda: SaveConfig(10), "save_interval="),
        (lambda: SaveConfig({"trian": SaveConfigMode()}), "'TRAIN'"),
        (lambda: ReductionConfig(["maen"]), "reductions: 'maen'.*'mean'"),
        (lambda: ReductionConfig(["l2"]), r"norms=\['l2'\]"),
        (lambda: Collection("mine").include("("), "not a regular expression"),
    ],
)
def test_a_wrong_config_is_named(make, said):
    with pytest.raises(ConfigError, match=said):
        make()


@pytest.mark.parametrize("name", field_types(Arguments))
def test_each_declared_argument_is_a_documented_parameter_with_a_check(out_dir, name):
    assert inspect.signature(BaseHook).parameters[name].default is None
    page = (Path(__file__).parents[2] / "docs" / "hook.md").read_text(encoding="utf-8")
    assert any(f"`{name}`" in row.split("|")[1] for row in page.splitlines() if row[:1] == "|")
    with pytest.raises(ConfigError, match=name):
        BaseHook(**{"out_dir": out_dir, name: object()})


@pytest.mark.parametrize("name", [x for x in field_types(Arguments) if x not in marked(NO_KEY)])
def test_each_declared_argument_is_a_key_and_a_variable(tmp_path, monkeypatch, name):
    """Only a key that is known and read can be refused for its value."""
    path, variable = tmp_path / "smhook.toml", f"SMHOOK_{name.upper()}"
    wrong = '"{?"' if name in ("rules", "profile") else "[[1]]"
    path.write_text(f"{name} = {wrong}")
    with pytest.raises(
        ConfigError, match=f"toml: {name}( must be|: .* is not valid| is not valid)"
    ):
        resolve_settings({"config_file": path})
    monkeypatch.setenv(variable, "{(")
    if name.endswith("_dir") or name == "include_collections":
        given = {} if name == "out_dir" else {"out_dir": "run"}
        assert "{(" in str(getattr(resolve_settings(given), name))
    else:
        with pytest.raises(ConfigError, match=variable):
            resolve_settings({"out_dir": "run"})


def test_what_can_be_edited_during_training():
    editable = """save_config reduction_config include_regex include_collections collections
        save_all health rules on_finding profile"""
    assert set(marked(EDITABLE)) == set(editable.split())


def test_the_signature_binds_and_is_inherited(out_dir):
    class Plain(BaseHook):
        pass

    class Own(BaseHook):
        def __init__(self, model):
            pass

    assert inspect.signature(Plain) == inspect.signature(BaseHook)
    assert list(inspect.signature(Own).parameters) == ["model"]
    with pytest.raises(TypeError, match="save_al"):
        BaseHook(out_dir, save_al=True)
    with pytest.raises(TypeError, match="positional"):
        BaseHook(out_dir, *[None] * 10)


def test_numpy_scalars_ranges_and_paths_become_plain_values(tmp_path):
    given = {"rank": np.int64(0), "world_size": np.uint8(2), "flush_secs": np.float32(2)}
    given |= {"strict": np.True_, "save_all": 1, "include_regex": np.array(["a"])}
    settings = resolve_settings(given | {"out_dir": tmp_path})
    found = [getattr(settings, name) for name in given]
    assert repr(found) == "[0, 2, 2.0, True, True, ('a',)]"
    assert settings.out_dir == str(tmp_path)
    for steps in (range(2), np.arange(2)):
        assert repr(SaveConfigMode(save_steps=steps).save_steps) == "[0, 1]"


def test_unwritable_and_unknown_places(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(ConfigError, match=r"out_dir.*file.*not a folder"):
        BaseHook(tmp_path / "file" / "run")
    with pytest.raises(ConfigError, match=r"out_dir.*s4://bucket/run"):
        BaseHook("s4://bucket/run")


def test_an_unknown_collection_without_patterns_stops_the_first_step(out_dir):
    hook = BaseHook(out_dir, include_collections=["attention"])
    with pytest.raises(ConfigError, match=r"'attention'.*no patterns"), hook.step():
        pass
    hook.get_collection("attention").include("att")
    record(hook, {"att": [1.0]})
    assert hook.flush()


def due(mode, *configs):
    schedule = Schedule.resolve(mode, *configs, SaveConfig(save_interval=500))
    return [step for step in range(1001) if schedule.next_due(step, 1) == step]


def test_save_steps_add_to_the_interval():
    assert due(modes.TRAIN, SaveConfig(save_steps=[3, 7])) == [0, 3, 7, 500, 1000]


def test_the_range_bounds_the_interval_but_not_save_steps():
    config = SaveConfig(save_interval=10, start_step=15, end_step=40, save_steps=[1])
    assert due(modes.TRAIN, config) == [1, 20, 30]


def test_each_field_comes_from_the_narrowest_setting():
    collection = SaveConfig({modes.EVAL: SaveConfigMode(save_interval=7)}, end_step=15)
    hook = SaveConfig({modes.TRAIN: SaveConfigMode(save_interval=5)}, save_interval=4, end_step=99)
    assert due(modes.EVAL, collection, hook) == [0, 7, 14]
    assert due(modes.TRAIN, collection, hook) == [0, 5, 10]
    assert due(modes.PREDICT, collection, hook) == [0, 4, 8, 12]
