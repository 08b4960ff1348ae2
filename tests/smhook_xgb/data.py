"""Small real data sets, and training on them."""

import xgboost
from sklearn import datasets

import smhook_xgb
from smhook.rules import Rule

BINARY = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
MULTICLASS = {"objective": "multi:softprob", "num_class": 3, "max_depth": 3, "nthread": 1}
RANDOM = {"subsample": 0.7, "colsample_bynode": 0.6, "seed": 3}


def cancer():
    """Training and validation matrices."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = x[:, :8]
    return xgboost.DMatrix(x[::2], y[::2]), xgboost.DMatrix(x[1::2], y[1::2])


def wine():
    x, y = datasets.load_wine(return_X_y=True)
    return xgboost.DMatrix(x[::2], y[::2]), xgboost.DMatrix(x[1::2], y[1::2])


def train(params, data, rounds, *callbacks, **options):
    evals = list(zip(data, ("train", "validation"), strict=True))
    return xgboost.train(
        params, data[0], rounds, evals=evals, callbacks=callbacks, verbose_eval=False, **options
    )


def hook_for(out_dir, collections, every=1, data=(None, None), **arguments):
    """A strict hook that saves these collections."""
    return smhook_xgb.Hook(
        out_dir,
        include_collections=collections,
        save_config=smhook_xgb.SaveConfig(save_interval=every),
        train_data=data[0],
        validation_data=data[1],
        strict=True,
        **arguments,
    )


def curve(trial, name):
    return {step: float(value) for step, value in trial.tensor(name).values().items()}


class ObjectsToRoundFour(Rule):
    def observe(self, step):
        return self.finding(step, "This is round 4.", "Stop.") if step.mode_step == 4 else None
