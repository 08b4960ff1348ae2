"""XGBoost's own loops and its scikit-learn estimators."""

import xgboost
from ledger import Training, main, program
from sklearn.model_selection import GridSearchCV
from tables import cancer, diabetes, digits


def account(name, losses, validations, booster):
    training = Training(name)
    for loss, validation in zip(losses, validations, strict=True):
        training.step(loss)
        training.validated(validation)
    training.finish(bytes(booster.save_raw()))
    return training


@program
def xgboost_train():
    """`train` on digits, with ten classes."""
    x, y, held_x, held_y = digits()
    sets = [(xgboost.DMatrix(x, y), "train"), (xgboost.DMatrix(held_x, held_y), "test")]
    settings = {"objective": "multi:softprob", "num_class": 10, "eta": 0.1, "max_depth": 3}
    log = {}
    booster = xgboost.train(settings, sets[0][0], 60, evals=sets, evals_result=log, verbose_eval=0)
    losses = [log[name]["mlogloss"] for _, name in sets]
    account("train-mlogloss", *losses, booster).assert_fell(to=0.25)


@program
def xgboost_early_stopping():
    """`XGBRegressor` on diabetes, stopped early."""
    x, y, held_x, held_y = diabetes()
    model = xgboost.XGBRegressor(
        n_estimators=500, learning_rate=0.03, max_depth=2, subsample=0.7, early_stopping_rounds=10
    )
    model.fit(x, y, eval_set=[(x, y), (held_x, held_y)], verbose=False)
    losses = [each["rmse"] for each in model.evals_result().values()]
    account("validation_0-rmse", *losses, model.get_booster()).assert_fell(to=0.85)


@program
def xgboost_cv():
    """`cv` on breast cancer, with five folds."""

    class Folds(xgboost.callback.TrainingCallback):
        def after_training(self, model):
            self.boosters = [fold.bst for fold in model.cvfolds]
            return model

    x, y, _, _ = cancer()
    settings = {"objective": "binary:logistic", "eta": 0.05, "max_depth": 2}
    log = xgboost.cv(settings, xgboost.DMatrix(x, y), 60, nfold=5, callbacks=[folds := Folds()])
    losses = log["train-logloss-mean"], log["test-logloss-mean"]
    training = account("train-logloss", *losses, folds.boosters[0])
    training.finish(*(bytes(each.save_raw()) for each in folds.boosters))
    training.assert_fell(to=0.4)


@program
def xgboost_grid_search():
    """A sweep of eleven fits by `GridSearchCV`."""

    class Accounted(xgboost.XGBClassifier):
        def fit(self, x, y):
            super().fit(x, y, eval_set=[(x, y), (data.held_x, data.held_y)], verbose=False)
            losses = [each["logloss"] for each in self.evals_result().values()]
            account("validation_0-logloss", *losses, self.get_booster()).assert_fell(to=0.5)
            return self

    data = cancer()
    model = Accounted(n_estimators=50, learning_rate=0.05)
    search = GridSearchCV(model, {"max_depth": [1, 2]}, cv=5, error_score="raise")
    assert search.fit(data.x, data.y).best_score_ > 0.9


if __name__ == "__main__":
    main()
