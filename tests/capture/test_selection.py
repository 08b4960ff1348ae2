import numpy as np
import pytest

import smhook
from smhook import BaseHook, Collection, ReductionConfig, SaveConfig, modes
from smhook.capture.selection import Stretch
from smhook.exceptions import TensorUnavailableForStep
from smhook.values.info import Kind
from tests.helpers import notices, record, saving_all

WEIGHT = np.array([[3.0, -4.0], [0.0, 0.0]], np.float32)


def train(hook, steps, mode=modes.TRAIN):
    for step in range(steps):
        record(hook, {"fc.weight": WEIGHT, "loss": np.float32(1 / (step + 1))}, mode)
        gradient = hook.recorder.declare("gradient/fc.weight", Kind.GRADIENT)
        hook.recorder.step.capture([gradient], [WEIGHT * 2])


def trained(hook, steps):
    with hook:
        train(hook, steps)
    return smhook.create_trial(hook.out_dir)


def test_health_is_the_default(out_dir):
    trial = trained(BaseHook(out_dir), 60)
    weight = trial.tensor("fc.weight")
    assert trial.tensor("loss").steps() == list(range(60))
    assert weight.steps() == [*range(10), 25, 50]
    assert [weight.reduction_value(25, name) for name in ("l2", "zeros", "l1")] == [5, 2, 7]
    assert weight.reduction_value(25, "max", abs=True) == 4
    with pytest.raises(TensorUnavailableForStep, match=r"include_collections=\['weights'\]"):
        weight.value(25)


def test_health_keeps_its_own_schedule_and_can_change_it(tmp_path):
    trial = trained(BaseHook(tmp_path / "a", save_config=SaveConfig(save_interval=7)), 15)
    assert trial.tensor("fc.weight").steps() == list(range(10))
    hook = BaseHook(tmp_path / "b")
    hook.get_collection("health").save_config = SaveConfig(save_interval=7)
    trial = trained(hook, 15)
    assert trial.tensor("fc.weight").steps() == [0, 7, 14]
    assert trial.tensor("loss").steps() == list(range(15))


def test_health_leaves_parameters_alone_outside_training(out_dir):
    with BaseHook(out_dir) as hook:
        train(hook, 2, modes.EVAL)
    assert smhook.create_trial(out_dir).tensor_names() == ["loss"]


def test_a_selection_keeps_losses(out_dir):
    config = SaveConfig(save_interval=4)
    trial = trained(BaseHook(out_dir, include_collections=["gradients"], save_config=config), 9)
    assert trial.tensor_names() == ["gradient/fc.weight", "loss"]
    assert trial.steps() == [0, 4, 8]


@pytest.mark.parametrize("selection", [{}, {"include_collections": ["health"]}])
def test_health_false_leaves_only_losses(out_dir, selection):
    hook = BaseHook(out_dir, health=False, save_config=SaveConfig(save_interval=4), **selection)
    trial = trained(hook, 9).with_health()
    assert (trial.tensor_names(), trial.steps()) == (["loss"], [0, 4, 8])
    assert ["health=False" in text for text in notices(trial)] == [True] * len(selection)


def test_health_can_be_set_up_beside_a_selection_without_being_named(out_dir):
    hook = BaseHook(out_dir, include_collections=["gradients"])
    hook.get_collection("health").save_config = SaveConfig(save_interval=7)
    trial = trained(hook, 15)
    assert trial.with_health().tensor("fc.weight").steps() == [0, 7, 14]
    assert (trial.steps(), notices(trial)) == ([0], [])


@pytest.mark.parametrize("selection", [{"include_collections": ["all"]}, {"save_all": True}])
def test_everything_by_name_or_by_flag_obeys_that_collections_interval(out_dir, selection):
    hook = BaseHook(out_dir, **selection)
    hook.get_collection("all").save_config = SaveConfig(save_interval=3)
    trial = trained(hook, 7)
    assert trial.tensor_names() == ["fc.weight", "gradient/fc.weight", "loss"]
    assert trial.tensor("fc.weight").steps() == [0, 3, 6]


def test_a_tensor_in_two_collections_gets_what_each_asks_for(out_dir):
    hook = BaseHook(
        out_dir, include_collections=["weights"], save_config=SaveConfig(save_interval=4)
    )
    reductions = ReductionConfig(abs_reductions=["min"], norms=["l2"])
    hook.add_collection(
        Collection("mine", [r"^fc\."], None, reductions, SaveConfig(save_interval=2))
    )
    trial = trained(hook, 5)
    weight = trial.tensor("fc.weight")
    assert list(weight.values()) == [0, 4]
    assert weight.reduction_values(2) == {("l2", False): 5, ("min", True): 0}
    assert trial.tensor_names(collection="mine") == ["fc.weight"]
    assert trial.collection("mine").reduction_config == reductions


def test_shape_alone(out_dir):
    trial = trained(saving_all(out_dir, reduction_config=ReductionConfig(save_shape=True)), 1)
    assert trial.tensor("fc.weight").shape(0) == (2, 2)
    assert trial.tensor("fc.weight").reduction_values(0) == {}
    assert trial.tensor("loss").value(0) == 1


def test_a_collection_changed_in_training_takes_effect_at_the_next_step(out_dir):
    with BaseHook(out_dir, include_regex=["^fc"], save_config=SaveConfig(save_interval=1)) as hook:
        train(hook, 2)
        hook.get_collection("default").include("^gradient")
        train(hook, 2)
    assert smhook.create_trial(out_dir).tensor("gradient/fc.weight").steps() == [2, 3]


def test_a_pattern_that_matches_nothing_is_reported_once_and_early(out_dir, caplog):
    with BaseHook(out_dir, include_regex=["fc.wieght", "gradient"]) as hook:
        train(hook, 102)
        assert "'fc.wieght' matched no tensor" in caplog.text
    (said,) = [text for text in notices(smhook.create_trial(out_dir)) if "matched" in text]
    assert "Did you mean 'fc.weight'?" in said


def test_empty_and_unselected_collections_are_reported(out_dir):
    hook = BaseHook(out_dir, include_collections=["biases"])
    hook.get_collection("forgotten").include("fc")
    said = notices(trained(hook, 1))
    assert "Collection 'biases' got no tensor." in said
    assert "Collection 'forgotten' is set up but not in include_collections." in said


def test_a_tensor_that_cannot_be_stored_costs_only_itself(out_dir):
    with saving_all(out_dir) as hook:
        for _ in range(2):
            record(hook, {"odd": np.array([object()]), "fine": WEIGHT})
    trial = smhook.create_trial(out_dir)
    assert trial.tensor_names() == ["fine"]
    assert len([text for text in notices(trial) if text.startswith("odd is not stored")]) == 1


def test_strict_raises_for_it(out_dir):
    with pytest.raises(TypeError, match="no stored form"):
        record(saving_all(out_dir, strict=True), {"odd": np.array([object()])})


def test_reused_buffers_never_mix_up_steps(out_dir):
    array = np.zeros(100_000, np.float32)
    with saving_all(out_dir, queue_bytes=1_000_000) as hook:
        for step in range(20):
            array[:] = step
            record(hook, {"a": array, "b": -array})
    trial = smhook.create_trial(out_dir)
    for name, sign in (("a", 1), ("b", -1)):
        stored = [np.unique(value).tolist() for value in trial.tensor(name).values().values()]
        assert stored == [[sign * step] for step in range(20)]


def test_a_pattern_that_fits_only_what_patterns_cannot_select_is_reported(out_dir):
    with BaseHook(out_dir, include_regex=["^update/"]) as hook:
        record(hook, {"update/w": WEIGHT}, kind=Kind.UPDATE)
    (notice,) = notices(smhook.create_trial(out_dir))
    assert "matched no tensor" in notice and "only through the collection" in notice


@pytest.mark.parametrize("name", [3, None, b"x", ["a"], "caf\udce9.png"], ids=ascii)
def test_a_name_that_is_not_text_costs_only_its_own_value(out_dir, name):
    with saving_all(out_dir) as hook:
        for _ in range(2):
            train(hook, 1)
            hook.save_tensor(name, WEIGHT)
    trial = smhook.create_trial(out_dir)
    assert (trial.tensor("loss").steps(), trial.damage) == ([0, 1], [])
    (notice,) = notices(trial)
    assert "its name must be text" in notice


def test_a_saved_tensor_joins_a_collection_that_is_named_later(out_dir):
    with BaseHook(out_dir) as hook:
        hook.get_collection("often").save_config = SaveConfig(save_interval=1)
        for collection in ("rarely", "rarely", "often"):
            with hook.step():
                hook.save_tensor("x", WEIGHT, collection)
    trial = smhook.create_trial(out_dir)
    assert (trial.tensor("x").steps(), trial.tensor_names(collection="often")) == ([0, 2], ["x"])


@pytest.mark.parametrize("seed", range(40))
def test_remembered_plans_follow_any_schedule(out_dir, seed):
    random = np.random.default_rng(seed)
    interval, start, length = random.choice([1, 1, 2, 7]), *random.integers(0, 20, 2)
    end, listed = start + length if seed % 3 else None, random.integers(0, 60, seed % 5).tolist()
    config = SaveConfig(None, interval, start, end, listed)
    with BaseHook(out_dir, save_all=True, save_config=config, dry_run=True) as hook:
        selection = hook.recorder.selection
        for stretch in (1, 2):
            selection.set_stretch(Stretch(stretch, health=1))
            regular = [
                x for x in range(start, 60 if end is None else end) if x % (interval * stretch) == 0
            ]
            for step in [*range(60), *random.integers(0, 60, 30).tolist()]:
                is_due = "all" in selection.plan(modes.TRAIN, step).collections
                assert is_due == (step in regular + listed)
