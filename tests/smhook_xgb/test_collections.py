import itertools

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import datasets

import smhook
import smhook_xgb
from smhook.exceptions import ConfigError
from smhook.values import names as probe_names
from tests.helpers import notices
from tests.smhook_xgb.data import BINARY, MULTICLASS, RANDOM, cancer, curve, hook_for, train, wine

DART = {"booster": "dart", "rate_drop": 0.4}
MODELS = {
    "binary": (BINARY, cancer),
    "multiclass": (MULTICLASS, wine),
    "forest": (MULTICLASS | RANDOM | {"num_parallel_tree": 2}, wine),
    "pruned": (BINARY | {"tree_method": "exact", "gamma": 4, "max_depth": 6}, cancer),
    "dart": (BINARY | DART, cancer),
}
each_model = pytest.mark.parametrize(("params", "load"), MODELS.values(), ids=MODELS)


def stored(trial, step, prefix):
    names = trial.tensor_names(step=step, regex=f"^{prefix}")
    return {name.removeprefix(prefix): trial.tensor(name).value(step) for name in names}


def test_health_is_metrics_on_every_round_and_importance_and_depth_on_the_schedule(out_dir):
    history = {}
    params = BINARY | {"eta": 0.02}
    booster = train(params, cancer(), 701, smhook_xgb.Hook(out_dir), evals_result=history)
    trial = smhook.create_trial(out_dir)
    for name, scores in history.items():
        assert curve(trial, f"{name}-logloss") == dict(enumerate(scores["logloss"]))
    schedule = [9, 25, 50, 100, 200, 300, 400, 500, 700]
    assert trial.tensor(trial.tensor_names(step=9, regex="/gain/")[0]).steps() == schedule
    for step, kind in itertools.product((9, 50, 700), ("weight", "total_gain", "cover")):
        scores = booster[: step + 1].get_score(importance_type=kind)
        shares = {name: score / sum(scores.values()) for name, score in scores.items()}
        assert stored(trial, step, f"feature_importance/{kind}/") == pytest.approx(shares, rel=1e-4)
    depths = [max(line.count("\t") for line in tree.split("\n")) for tree in booster.get_dump()]
    assert depths[0] == BINARY["max_depth"]
    schedule = [0, 700]
    assert curve(trial, probe_names.TREE_DEPTH) == {step: depths[step] for step in schedule}
    leaves = [tree.count("leaf") for tree in booster.get_dump()]
    assert curve(trial, probe_names.TREE_LEAVES) == {step: leaves[step] for step in schedule}
    assert trial.modes() == [smhook.modes.TRAIN]
    assert trial.status == "finished"
    assert notices(trial) == []


def test_a_selection_is_saved_every_tenth_round_with_the_metrics(out_dir):
    train(BINARY, cancer(), 21, smhook_xgb.Hook(out_dir, include_collections=["trees"]))
    trial = smhook.create_trial(out_dir)
    assert trial.steps() == trial.tensor("train-logloss").steps() == [0, 10, 20]
    assert trial.tensor_names(regex="importance") == []
    assert trial.tensor_names(collection="losses") == ["train-logloss", "validation-logloss"]


@each_model
def test_importance_is_the_boosters_scaled_to_sum_to_one(out_dir, params, load):
    booster = train(params, load(), 7, hook_for(out_dir, ["feature_importance"], every=3))
    trial = smhook.create_trial(out_dir)
    for step in (0, 3, 6):
        for kind in ("weight", "gain", "cover", "total_gain", "total_cover"):
            scores = booster[: step + 1].get_score(importance_type=kind)
            shares = {name: score / sum(scores.values()) for name, score in scores.items()}
            found = stored(trial, step, f"feature_importance/{kind}/")
            assert found == pytest.approx(shares, rel=1e-5)


def assert_trees_match(trial, booster, step):
    frame = booster.trees_to_dataframe()
    per_round = len(booster.get_dump()) // booster.num_boosted_rounds()
    frame = frame[frame.Tree // per_round == step]
    found = stored(trial, step, "trees/")
    assert set(found) == set(frame.columns)
    for column in ("Tree", "Node", "Split", "Gain", "Cover"):
        np.testing.assert_allclose(found[column], frame[column].to_numpy(float), rtol=1e-6)
    for column in ("ID", "Feature", "Yes", "No", "Missing"):
        assert found[column].tolist() == [str(cell) for cell in frame[column]]
    categories = [",".join(cell) if isinstance(cell, list) else "nan" for cell in frame.Category]
    assert found["Category"].tolist() == categories


@each_model
def test_trees_are_that_rounds_rows_of_the_dataframe(out_dir, params, load):
    booster = train(params, load(), 5, hook_for(out_dir, ["trees"], every=2))
    for step in (0, 2, 4):
        assert_trees_match(smhook.create_trial(out_dir), booster, step)


def test_named_and_categorical_features_with_missing_values(out_dir):
    random = np.random.default_rng(0)
    colour, size = random.integers(0, 9, 300), random.normal(size=300)
    y = np.isin(colour, (1, 4, 7)) + size
    size[::7] = np.nan
    x = pd.DataFrame({"colours": pd.Categorical(colour), "size in m/s": size})
    hook = hook_for(out_dir, ["trees", "average_shap"], data=((x, y), None))
    model = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, callbacks=[hook])
    model.fit(x, y)
    trial = smhook.create_trial(out_dir)
    assert_trees_match(trial, model.get_booster(), 2)
    assert set(stored(trial, 2, "trees/")["Category"]) != {"nan"}
    assert set(stored(trial, 2, "average_shap/")) == {"colours", "size in m/s"}


@pytest.mark.parametrize(
    ("params", "load"),
    [*MODELS.values(), ({"booster": "gblinear", "updater": "coord_descent"}, cancer)],
    ids=[*MODELS, "linear"],
)
def test_shap_predictions_and_labels_are_the_models_at_that_round(out_dir, params, load):
    data = load()
    collections = ["average_shap", "full_shap", "predictions", "labels"]
    train(params, data, 7, hook_for(out_dir, collections, every=3, data=data))
    trial = smhook.create_trial(out_dir)
    for step in (0, 6):
        booster = train(params, data, step + 1)
        shap = booster.predict(data[0], pred_contribs=True)
        full, average = stored(trial, step, "full_shap/"), stored(trial, step, "average_shap/")
        assert set(full) == set(average) == {f"f{i}" for i in range(data[0].num_col())}
        for i in range(data[0].num_col()):
            assert full[f"f{i}"].shape == shap[..., i].shape
            np.testing.assert_allclose(full[f"f{i}"], shap[..., i], atol=1e-5)
            np.testing.assert_allclose(average[f"f{i}"], shap[..., i].mean(axis=0), atol=1e-5)
        np.testing.assert_array_equal(trial.predictions(step)[0], booster.predict(data[1]))
        np.testing.assert_array_equal(trial.labels(step)[0], data[1].get_label())


def test_hyperparameters_are_those_given(out_dir):
    given = BINARY | {"eval_metric": ["auc", "error"], "base_score": None, "odd": {"a": 1}}
    train(BINARY, cancer(), 1, hook_for(out_dir, ["hyperparameters"], hyperparameters=given))
    found = stored(smhook.create_trial(out_dir), 0, "hyperparameters/")
    as_text = {"base_score": "None", "odd": "{'a': 1}"}
    assert {key: value.tolist() for key, value in found.items()} == given | as_text


def test_hyperparameters_not_given_are_the_boosters_at_that_round(out_dir):
    schedule = xgboost.callback.LearningRateScheduler([0.2, 0.1])
    params = BINARY | {"scale_pos_weight": 2}
    train(params, cancer(), 2, schedule, hook_for(out_dir, ["hyperparameters"]))
    trial = smhook.create_trial(out_dir)
    assert curve(trial, "hyperparameters/eta") == {0: 0.2, 1: 0.1}
    found = stored(trial, 1, "hyperparameters/")
    assert {key: found[key].tolist() for key in params} == params


def test_a_pattern_selects_single_tensors_and_computes_nothing_else(out_dir, monkeypatch):
    data = cancer()
    monkeypatch.setattr(xgboost.Booster, "get_score", None)
    hook = hook_for(out_dir, None, data=data, include_regex=["average_shap/f7"], health=False)
    train(BINARY, data, 2, hook)
    names = ["average_shap/f7", "train-logloss", "validation-logloss"]
    assert smhook.create_trial(out_dir).tensor_names() == names


@pytest.mark.parametrize(
    ("collection", "argument"),
    [
        ("average_shap", "train_data"),
        ("full_shap", "train_data"),
        ("predictions", "validation_data"),
        ("labels", "validation_data"),
    ],
)
def test_a_collection_without_its_data_raises_at_set_up(out_dir, collection, argument):
    with pytest.raises(ConfigError, match=f"{collection}.*{argument}"):
        smhook_xgb.Hook(out_dir, include_collections=[collection])
    hook = smhook_xgb.Hook(out_dir)
    hook.add_collection(collection)
    with pytest.raises(ConfigError, match=argument):
        train(BINARY, cancer(), 1, hook)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"train_data": object()}, "train_data must be a DMatrix"),
        ({"validation_data": ("a.bin", "parquet")}, "content type"),
        ({"hyperparameters": 3}, "hyperparameters must map"),
        ({"validation_data": np.ones((2, 2)), "include_collections": ["labels"]}, "has labels"),
    ],
)
def test_wrong_arguments_are_named(out_dir, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        smhook_xgb.Hook(out_dir, **arguments)


@pytest.mark.filterwarnings("ignore:.*Text file input")
def test_data_can_be_a_file_as_in_smdebug(out_dir, tmp_path):
    x, y = datasets.load_wine(return_X_y=True)
    np.savetxt(tmp_path / "wine.csv", np.c_[y, x], delimiter=",")
    data = (None, (tmp_path / "wine.csv", "text/csv"))
    train(MULTICLASS, wine(), 1, hook_for(out_dir, ["labels"], data=data))
    np.testing.assert_array_equal(smhook.create_trial(out_dir).labels(0)[0], y)


@pytest.mark.parametrize(
    ("params", "missing"),
    [
        ({"booster": "gblinear", "objective": "multi:softprob", "num_class": 3}, ["trees"]),
        (MULTICLASS | {"multi_strategy": "multi_output_tree"}, ["average_shap", "full_shap"]),
    ],
)
def test_what_a_model_cannot_give_is_said_once_and_the_rest_is_stored(out_dir, params, missing):
    data = wine()
    train(params, data, 3, hook_for(out_dir, ["health"], data=data, save_all=True))
    trial = smhook.create_trial(out_dir)
    assert [message.split("'")[1] for message in notices(trial)] == missing
    assert sum(stored(trial, 2, "feature_importance/weight/").values()) == pytest.approx(1)
    assert trial.tensor("predictions").steps() == [0, 1, 2]


def test_data_of_the_wrong_width_costs_only_its_collection(out_dir):
    hook = smhook_xgb.Hook(out_dir, save_all=True, train_data=wine()[0])
    train(BINARY, cancer(), 11, hook)
    trial = smhook.create_trial(out_dir)
    assert sum("has 13 features and the model has 8" in text for text in notices(trial)) == 2
    assert trial.tensor("trees/Node").steps() == [0, 10]


def test_a_classifier_with_validation_data_feeds_the_class_rules(out_dir):
    data = wine()
    booster = train(MULTICLASS, data, 1, smhook_xgb.Hook(out_dir, validation_data=data[1]))
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (data[1].get_label().astype(int), booster.predict(data[1]).argmax(1)), 1)
    (note,) = smhook.create_trial(out_dir).notes(probe_names.CLASSES)
    assert note.data["counts"] == expected.tolist()


def test_each_tree_is_read_a_bounded_number_of_times(out_dir, monkeypatch):
    rounds_read = []

    def counting(original):
        def method(self, *args, **options):
            rounds_read.append(self.num_boosted_rounds())
            return original(self, *args, **options)

        return method

    for name in ("get_score", "save_raw", "get_dump", "predict"):
        monkeypatch.setattr(xgboost.Booster, name, counting(getattr(xgboost.Booster, name)))
    data = cancer()
    train(BINARY, data, 40, hook_for(out_dir, ["health", "trees", "full_shap"], 5, (data[0], None)))
    assert rounds_read
    assert max(rounds_read) <= 16  # the longest gap between two due rounds
