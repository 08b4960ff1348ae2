import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import smhook
import smhook_lgb
from smhook.exceptions import ConfigError
from smhook.values import names
from tests.helpers import notices
from tests.smhook_lgb.data import BINARY, MULTICLASS, QUIET, cancer, curve, everything, train, wine


def stored(trial, step, prefix):
    found = trial.tensor_names(step=step, regex=f"^{prefix}")
    return {name.removeprefix(prefix): trial.tensor(name).value(step) for name in found}


def walk(table, row):
    """The value of the leaf that the stored tree sends this row to."""
    node = table.iloc[0]
    while node.Feature != "Leaf":
        value = row[node.Feature]
        passes = value <= node.Split or f"{value:.0f}" in node.Category.split(",")
        node = table.loc[node.Missing if np.isnan(value) else node.Yes if passes else node.No]
    return node.Gain


def test_the_stored_trees_predict_what_the_model_does(out_dir):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"colour": random.integers(0, 9, 400), "size": random.normal(size=400)})
    x["age"] = random.normal(size=400)
    y = 3 * np.isin(x.colour, (1, 4, 7)) + x["size"] + x.age
    x.loc[::7, "size"] = np.nan
    data = lightgbm.Dataset(x, y, categorical_feature=["colour"])
    hook = everything(out_dir, (None, None))
    booster = lightgbm.train(QUIET | {"min_data_per_group": 5}, data, 3, callbacks=[hook])
    table = pd.DataFrame(stored(smhook.create_trial(out_dir), 2, "trees/")).set_index("ID")
    assert set(table.Tree) == {2} and set(table.Category) != {"nan"}
    x.loc[::5, "age"] = np.nan
    found = [walk(table, row) for _, row in x[:100].iterrows()]
    np.testing.assert_allclose(found, booster.predict(x[:100], start_iteration=2))


@pytest.mark.parametrize(
    ("params", "load"),
    [(MULTICLASS, wine), (BINARY | {"boosting": "dart", "drop_rate": 0.6, "skip_drop": 0}, cancer)],
)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_shap_importance_and_depth_are_the_models(out_dir, params, load, form):
    (x, _), validation = data = load()
    booster = train(params, data, 7, everything(out_dir, (form(x), validation), every=3))
    trial = smhook.create_trial(out_dir)
    shap = booster.predict(x, pred_contrib=True).reshape(len(x), -1, x.shape[1] + 1).squeeze()
    np.testing.assert_allclose(trial.tensor("full_shap/Column_6").value(6), shap[..., 6], atol=1e-5)
    splits = dict(zip(booster.feature_name(), booster.feature_importance(), strict=True))
    shares = {name: count / sum(splits.values()) for name, count in splits.items() if count}
    assert stored(trial, 6, "feature_importance/weight/") == pytest.approx(shares)
    frame = booster.trees_to_dataframe()
    depths = frame.groupby(frame.tree_index // booster.num_model_per_iteration()).node_depth.max()
    assert curve(trial.with_health(), names.TREE_DEPTH) == dict(depths - 1)
    assert np.sum(trial.notes(names.CLASSES)[0].data["counts"]) == len(validation[1])


def test_rounds_that_find_no_split_are_counted_and_have_no_trees(out_dir):
    booster = train(BINARY | {"min_split_gain": 150}, cancer(), 9, everything(out_dir, cancer()))
    trial = smhook.create_trial(out_dir)
    assert 0 < booster.num_trees() < 8
    assert trial.steps() == list(range(9))
    assert trial.tensor("trees/Tree").steps() == list(range(booster.num_trees()))
    shap = booster.predict(cancer()[0][0], pred_contrib=True)
    np.testing.assert_allclose(trial.tensor("full_shap/Column_7").value(8), shap[:, 7], atol=1e-5)
    assert notices(trial) == []


def test_hyperparameters_have_their_main_names_and_the_rounds_values(out_dir):
    schedule = lightgbm.reset_parameter(learning_rate=[0.2, 0.1])
    train(BINARY | {"reg_alpha": 2}, cancer(), 2, schedule, everything(out_dir, cancer()))
    trial = smhook.create_trial(out_dir)
    assert curve(trial, "hyperparameters/learning_rate") == {0: 0.2, 1: 0.1}
    found = stored(trial, 1, "hyperparameters/")
    assert (found["lambda_l1"], found["objective"]) == (2, "binary")


def test_the_rules_judge_a_loss_whatever_the_names_and_the_order(out_dir):
    metrics = ["auc", "binary_error", "l2"]
    train(BINARY | {"metric": metrics}, cancer(), 1, smhook_lgb.Hook(out_dir))
    trial = smhook.create_trial(out_dir)
    curves = {name: trial.tensor(name).info.curve for name in trial.tensor_names(regex="-")}
    assert {x: y for x, y in curves.items() if y} == {
        "fitted-l2": "training",
        "held-l2": "validation",
    }


def test_a_custom_objective_with_no_metric_is_recorded(out_dir):
    def squared(scores, data):
        return scores - data.get_label(), np.ones_like(scores)

    train(QUIET | {"objective": squared}, cancer(), 2, everything(out_dir, cancer()))
    assert smhook.create_trial(out_dir).tensor("predictions").steps() == [0, 1]


@pytest.mark.parametrize("data", [lightgbm.Dataset(np.eye(2)), (np.eye(2), ["a", "b"])])
def test_data_that_cannot_be_used_is_refused(out_dir, data):
    with pytest.raises(ConfigError, match="validation_data must be features"):
        smhook_lgb.Hook(out_dir, validation_data=data)
