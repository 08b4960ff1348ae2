import copy
import pickle

import numpy as np
import pytest
import xgboost
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from xgboost.callback import EarlyStopping, TrainingCallback

import smhook
import smhook_xgb
from smhook.job import lifecycle
from smhook_xgb import ensemble
from tests.helpers import notices, run_python
from tests.smhook_xgb.data import BINARY, RANDOM, ObjectsToRoundFour, cancer, curve, hook_for, train

X, Y = datasets.load_breast_cancer(return_X_y=True)


def everything(out_dir, data):
    return hook_for(out_dir, ["health"], data=data, save_all=True)


def estimator(hook, rounds=4):
    return xgboost.XGBClassifier(n_estimators=rounds, max_depth=2, n_jobs=1, callbacks=[hook])


def fit(model):
    return model.fit(X, Y, eval_set=[(X, Y)], verbose=False)


def rounds_by_attempt(out_dir):
    attempts = range(len(smhook.create_trial(out_dir).attempts()))
    return [smhook.create_trial(out_dir, attempt=n).steps() for n in attempts]


@pytest.mark.parametrize(
    "params",
    [
        RANDOM,
        RANDOM | {"tree_method": "approx"},
        RANDOM | {"tree_method": "exact", "colsample_bynode": 1, "colsample_bylevel": 0.6},
        RANDOM | {"booster": "dart", "rate_drop": 0.3},
    ],
)
@pytest.mark.parametrize("as_in_old_versions", [False, True])
def test_the_model_is_the_same_byte_for_byte(out_dir, params, as_in_old_versions, monkeypatch):
    if as_in_old_versions:
        monkeypatch.setattr(ensemble, "_SLICING_RESEEDS", True)
    plain = train(BINARY | params, cancer(), 8)
    data = cancer()
    hooked = train(BINARY | params, data, 8, everything(out_dir, data))
    assert hooked.save_raw("json") == plain.save_raw("json")


@pytest.mark.parametrize("order", ["hook first", "hook last", "argument"])
def test_early_stopping_is_unchanged_and_the_last_round_is_stored(out_dir, order):
    def run(*hook):
        history = {}
        if order == "argument":
            callbacks, options = hook, {"early_stopping_rounds": 2}
        else:
            stopping = EarlyStopping(rounds=2, save_best=True)
            callbacks = (*hook, stopping) if order == "hook first" else (stopping, *hook)
            options = {}
        booster = train(BINARY, cancer(), 200, *callbacks, evals_result=history, **options)
        return booster.save_raw("json"), history["validation"]["logloss"]

    model, scores = run()
    assert run(hook_for(out_dir, ["trees"])) == (model, scores)
    trial = smhook.create_trial(out_dir)
    assert len(scores) < 200
    assert curve(trial, "validation-logloss") == dict(enumerate(scores))
    assert trial.tensor("trees/Tree").value(len(scores) - 1)[0] == len(scores) - 1


def test_a_round_that_another_callback_prevents_is_not_stored(out_dir):
    class StopBefore(TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            return epoch == 3

    train(BINARY, cancer(), 9, smhook_xgb.Hook(out_dir), StopBefore())
    assert smhook.create_trial(out_dir).steps() == [0, 1, 2]


@pytest.mark.parametrize("same_hook", [True, False])
def test_continued_training_goes_on_from_the_models_round(out_dir, same_hook):
    data = cancer()
    hook = everything(out_dir, data)
    first = train(BINARY, data, 4, hook)
    hook = hook if same_hook else everything(out_dir, data)
    booster = train(BINARY, data, 3, hook, xgb_model=first)
    trial = smhook.create_trial(out_dir)
    assert rounds_by_attempt(out_dir) == [[0, 1, 2, 3], [4, 5, 6]]
    assert trial.steps(smhook.modes.TRAIN) == list(range(7))
    shap = booster.predict(data[0], pred_contribs=True)
    np.testing.assert_allclose(trial.tensor("full_shap/f7").value(6), shap[:, 7], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*updater")
def test_refreshing_a_model_counts_its_rounds_from_zero(out_dir):
    first = train(BINARY, cancer(), 3)
    params = BINARY | {"process_type": "update", "updater": "refresh"}
    plain = train(params, cancer()[::-1], 3, xgb_model=first)
    hooked = train(params, cancer()[::-1], 3, hook_for(out_dir, ["health"]), xgb_model=first)
    assert hooked.save_raw("json") == plain.save_raw("json")
    assert smhook.create_trial(out_dir).steps() == [0, 1, 2]


def test_cv_is_unchanged_and_stores_mean_and_deviation(out_dir):
    def run(*hook):
        stopping = EarlyStopping(rounds=2)
        return xgboost.cv(
            BINARY | RANDOM,
            cancer()[0],
            6,
            nfold=3,
            callbacks=[stopping, *hook],
        )

    plain = run()
    assert run(everything(out_dir, cancer())).equals(plain)
    trial = smhook.create_trial(out_dir)
    assert curve(trial, "test-logloss") == dict(plain["test-logloss-mean"])
    assert curve(trial, "train-logloss-std") == dict(plain["train-logloss-std"])
    assert trial.tensor("average_shap/f0").steps() == list(range(6))
    assert notices(trial) == []


def test_a_fit_that_raised_is_recorded_so_and_the_next_works(out_dir):
    class Fail(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 2:
                raise ZeroDivisionError

    hook = smhook_xgb.Hook(out_dir)
    with pytest.raises(ZeroDivisionError):
        train(BINARY, cancer(), 9, hook, Fail())
    train(BINARY, cancer(), 2, hook)
    attempts = smhook.create_trial(out_dir).attempts()
    assert [attempt.status for attempt in attempts] == ["exception", "finished"]
    assert rounds_by_attempt(out_dir) == [[0, 1, 2], [0, 1]]


def test_values_from_the_user_go_to_the_round_in_progress(out_dir):
    hook = smhook_xgb.Hook(out_dir)

    class Save(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            hook.save_scalar("round", epoch)

    hook.save_scalar("before", 7)
    train(BINARY, cancer(), 3, hook, Save())
    trial = smhook.create_trial(out_dir)
    assert curve(trial, "scalar/round") == {0: 0, 1: 1, 2: 2}
    assert curve(trial, "scalar/before") == {0: 7}


@pytest.mark.parametrize(
    "duplicate", [clone, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copied_estimator_records_only_when_fitted_and_the_original_goes_on(out_dir, duplicate):
    hook = smhook_xgb.Hook(out_dir, overwrite=True, on_finding=lambda finding: None)
    hook.get_collection("mine").include("trees/Gain")
    model = fit(estimator(hook))
    twin = duplicate(model)
    assert lifecycle.open_hooks(smhook.BaseHook) == [hook]
    fit(twin.set_params(n_estimators=2))
    fit(twin.set_params(n_estimators=1))
    fit(model.set_params(n_estimators=3))
    assert rounds_by_attempt(out_dir) == [[0, 1, 2, 3], [0, 1], [0], [0, 1, 2]]
    assert smhook.create_trial(out_dir, attempt=2).tensor_names(collection="mine") == ["trees/Gain"]
    assert lifecycle.open_hooks(smhook.BaseHook) == [hook]


def test_each_fit_of_a_grid_search_is_an_attempt(out_dir):
    with hook_for(out_dir, ["average_shap"], data=((X, Y), None), overwrite=True) as hook:
        search = GridSearchCV(estimator(hook), {"n_estimators": [1, 3]}, cv=2).fit(X, Y)
    best = list(range(search.best_params_["n_estimators"]))
    assert rounds_by_attempt(out_dir) == [[0], [0], [0, 1, 2], [0, 1, 2], best]
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("average_shap/f0").steps() == best
    assert not any("No step" in message for message in notices(trial))


def test_a_pickle_holds_no_data_and_loads_where_the_run_cannot_be_written(tmp_path):
    out_dir = tmp_path / "runs" / "a"
    model = fit(estimator(hook_for(out_dir, ["average_shap"], data=((X, Y), None))))
    pickled = pickle.dumps(model)
    assert len(pickled) < X.size
    fit(pickle.loads(pickled))
    assert any("no train_data" in message for message in notices(smhook.create_trial(out_dir)))
    (tmp_path / "runs").rename(tmp_path / "moved")
    (tmp_path / "runs").touch()
    np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(X), model.predict_proba(X))


def test_arguments_come_in_smdebugs_order(out_dir):
    shared = (out_dir, False, None, False, None, None, None, ["hyperparameters", "labels"], False)
    data = cancer()
    train(BINARY, data, 1, smhook_xgb.Hook(*shared, "one", {"eta": 0.3}, *data))
    assert {"hyperparameters/eta", "labels"} < set(smhook.create_trial(out_dir).tensor_names())


def test_get_hook_gives_the_open_hook(out_dir):
    assert smhook_xgb.get_hook() is None
    assert smhook_xgb.Hook(out_dir) is smhook_xgb.get_hook()


def test_importing_without_xgboost_names_the_extra():
    result = run_python("import sys; sys.modules['xgboost'] = None; import smhook_xgb")
    assert "[xgboost] extra" in result.stderr


def test_a_rule_stops_training_by_xgboosts_own_means(out_dir):
    hook = smhook_xgb.Hook(out_dir, on_finding="stop", rules=[ObjectsToRoundFour])
    assert train(BINARY, cancer(), 30, hook).num_boosted_rounds() == 5
    assert len(xgboost.cv(BINARY, cancer()[0], 30, nfold=2, callbacks=[hook])) == 5
    assert train(BINARY, cancer(), 3, hook).num_boosted_rounds() == 3
    attempts = smhook.create_trial(out_dir).attempts()
    assert [attempt.status for attempt in attempts] == ["stopped", "stopped", "finished"]


def test_the_profiler_times_rounds_and_says_what_it_cannot_tell(out_dir):
    train(BINARY, cancer(), 5, smhook_xgb.Hook(out_dir, profile=True))
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("profile/step").steps() == list(range(5))
    assert "one call" in trial.notes("profile_process")[-1].data["not_measured"]["forward"]
