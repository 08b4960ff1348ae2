import concurrent.futures
import pickle
import threading

import lightgbm
import pytest
from lightgbm.callback import EarlyStopException
from sklearn.model_selection import GridSearchCV

import smhook
import smhook_lgb
from tests.helpers import notices, run_python
from tests.smhook_lgb.data import BINARY, QUIET, RANDOM, cancer, curve, everything, train


class ObjectsToRoundFour(smhook.Rule):
    def observe(self, step):
        return self.finding(step, "This is round 4.", "Stop.") if step.mode_step == 4 else None


def attempts(out_dir):
    """The status and the rounds of each."""
    return [
        (attempt.status, smhook.create_trial(out_dir, attempt=number).steps())
        for number, attempt in enumerate(smhook.create_trial(out_dir).attempts())
    ]


def cross_validate(rounds, *callbacks, **options):
    data = lightgbm.Dataset(*cancer()[0])
    return lightgbm.cv(BINARY | RANDOM, data, rounds, nfold=3, callbacks=list(callbacks), **options)


@pytest.mark.parametrize(
    "params",
    [
        RANDOM | {"boosting": "dart", "drop_rate": 0.5},
        RANDOM | {"boosting": "rf"},
        {"data_sample_strategy": "goss", "learning_rate": 0.5, "extra_trees": True},
        {"linear_tree": True},
    ],
)
def test_the_model_is_the_same_byte_for_byte(out_dir, params, capfd):
    plain = train(BINARY | params, cancer(), 8)
    hooked = train(BINARY | params, cancer(), 8, everything(out_dir, cancer()))
    assert hooked.model_to_string() == plain.model_to_string()
    assert "[LightGBM]" not in capfd.readouterr().out


@pytest.mark.parametrize("by", ["callback", "parameter"])
def test_early_stopping_is_unchanged_and_every_round_is_stored_at_once(out_dir, by):
    def run(*hook):
        history, params = {}, BINARY | ({"early_stopping_round": 2} if by == "parameter" else {})
        stopping = [lightgbm.early_stopping(2, verbose=False)] * (by == "callback")
        booster = train(
            params, cancer(), 200, *stopping, lightgbm.record_evaluation(history), *hook
        )
        return booster.model_to_string(), history["held"]["binary_logloss"]

    plain_init = EarlyStopException.__init__
    model, scores = run()
    assert run(smhook_lgb.Hook(out_dir, strict=True)) == (model, scores)
    assert len(scores) < 200
    assert attempts(out_dir) == [("finished", list(range(len(scores))))]
    assert curve(smhook.create_trial(out_dir), "held-binary_logloss") == dict(enumerate(scores))
    assert EarlyStopException.__init__ is plain_init


def test_early_stopping_on_another_thread_does_not_end_the_fit(out_dir):
    def stop_elsewhere(env):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(EarlyStopException, 0, []).result()

    train(BINARY, cancer(), 3, smhook_lgb.Hook(out_dir), stop_elsewhere)
    assert attempts(out_dir) == [("finished", [0, 1, 2])]


def test_fits_that_stop_early_on_two_threads_are_each_complete(tmp_path):
    together = threading.Barrier(2)

    def fit(last):
        def stop(env):
            if env.iteration == 0:
                together.wait(60)
            if env.iteration == last:
                raise EarlyStopException(last, env.evaluation_result_list)

        train(BINARY, cancer(), 9, smhook_lgb.Hook(tmp_path / str(last)), stop)
        return attempts(tmp_path / str(last))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit, (1, 2))) == [[("finished", [0, 1])], [("finished", [0, 1, 2])]]


def test_init_model_continues_the_numbering(out_dir):
    hook = smhook_lgb.Hook(out_dir, strict=True)
    train(BINARY, cancer(), 2, hook, init_model=train(BINARY, cancer(), 3, hook))
    assert attempts(out_dir) == [("finished", [0, 1, 2]), ("finished", [3, 4])]
    assert len(smhook.create_trial(out_dir).trainings()) == 1


def test_cv_is_unchanged_and_stores_mean_and_deviation(out_dir):
    plain = cross_validate(5, eval_train_metric=True)
    assert cross_validate(5, everything(out_dir, cancer()), eval_train_metric=True) == plain
    trial = smhook.create_trial(out_dir)
    for name, key in (("valid-binary_logloss", "mean"), ("valid-binary_logloss-std", "stdv")):
        assert curve(trial, name) == dict(enumerate(plain[f"valid binary_logloss-{key}"]))
    assert trial.tensor("train-binary_logloss").info.curve == "training"
    assert trial.tensor("average_shap/Column_0").steps() == list(range(5))
    assert notices(trial) == []


def test_a_rule_stops_training_and_the_logs_match_the_model(out_dir):
    hook, history = smhook_lgb.Hook(out_dir, on_finding="stop", rules=[ObjectsToRoundFour]), {}
    booster = train(BINARY, cancer(), 30, lightgbm.record_evaluation(history), hook)
    assert booster.num_trees() == len(history["held"]["binary_logloss"]) == 5
    assert booster.best_score["held"]["binary_logloss"] == history["held"]["binary_logloss"][-1]
    assert len(cross_validate(30, hook)["valid binary_logloss-mean"]) == 5
    assert train(BINARY, cancer(), 2, hook).num_trees() == 2
    assert attempts(out_dir) == [("stopped", [0, 1, 2, 3, 4])] * 2 + [("finished", [0, 1])]


def test_a_fit_that_raised_is_recorded_so_and_the_next_works(out_dir):
    hook = smhook_lgb.Hook(out_dir)
    with pytest.raises(ZeroDivisionError):
        train(BINARY, cancer(), 9, hook, lambda env: 1 / (env.iteration - 2))
    train(BINARY, cancer(), 2, hook)
    assert attempts(out_dir) == [("exception", [0, 1, 2]), ("finished", [0, 1])]


def test_each_fit_of_a_grid_search_is_a_training(out_dir):
    search = GridSearchCV(
        lightgbm.LGBMClassifier(n_jobs=1, verbose=-1), {"n_estimators": [2]}, cv=2
    )
    search.fit(*cancer()[0], callbacks=[smhook_lgb.Hook(out_dir, overwrite=True, strict=True)])
    assert attempts(out_dir) == [("finished", [0, 1])] * 3
    assert len(smhook.create_trial(out_dir).trainings()) == 3


def test_a_pickled_hook_records_each_fit_as_in_a_parallel_search(out_dir):
    with smhook_lgb.Hook(out_dir, strict=True) as hook:
        twin = pickle.loads(pickle.dumps(hook))
        train(BINARY, cancer(), 2, twin, lightgbm.early_stopping(5, verbose=False))
        train(QUIET | {"learning_rate": 9}, cancer(), 9, twin, lightgbm.early_stopping(1))
    assert attempts(out_dir) == [("finished", [0, 1])] * 2


def test_importing_without_lightgbm_names_the_extra():
    result = run_python("import sys; sys.modules['lightgbm'] = None; import smhook_lgb")
    assert "[lightgbm] extra" in result.stderr


@pytest.mark.parametrize("patience", [30, 1000])
def test_the_default_hook_stores_every_round_of_a_long_fit(out_dir, patience):
    history, hook = {}, smhook_lgb.Hook(out_dir, strict=True)
    stopping = lightgbm.early_stopping(patience, verbose=False)
    train(BINARY, cancer(), 120, hook, lightgbm.record_evaluation(history), stopping)
    trial, scores = smhook.create_trial(out_dir), history["held"]["binary_logloss"]
    assert (len(scores) == 120) == (patience > 120)
    assert curve(trial, "held-binary_logloss") == dict(enumerate(scores))
    assert curve(trial, "probe/trees/leaves")[len(scores) - 1] == BINARY["num_leaves"]
