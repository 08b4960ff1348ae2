import pytest

from smhook import BaseHook, Collection, ReductionConfig, SaveConfig, SaveConfigMode, modes
from smhook.config.schedule import Schedule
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
