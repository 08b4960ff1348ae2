"""Small real data sets, and training on them."""

import lightgbm
from sklearn import datasets

import smhook_lgb

QUIET = {"verbose": -1, "num_threads": 1}
BINARY = QUIET | {"objective": "binary", "num_leaves": 6}
MULTICLASS = QUIET | {"objective": "multiclass", "num_class": 3, "min_data_in_leaf": 5}
RANDOM = {"subsample": 0.7, "subsample_freq": 1, "colsample_bynode": 0.6, "seed": 3}


def halves(x, y):
    return (x[::2].copy(), y[::2].copy()), (x[1::2].copy(), y[1::2].copy())


def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return halves(x[:, :8], y)


def wine():
    return halves(*datasets.load_wine(return_X_y=True))


def train(params, data, rounds, *callbacks, **options):
    sets = [lightgbm.Dataset(*part) for part in data]
    options = {"valid_sets": sets, "valid_names": ["fitted", "held"], **options}
    return lightgbm.train(params, sets[0], rounds, callbacks=list(callbacks), **options)


def everything(out_dir, data, every=1):
    """A strict hook that saves all collections."""
    return smhook_lgb.Hook(
        out_dir,
        save_all=True,
        save_config=smhook_lgb.SaveConfig(save_interval=every),
        train_data=data[0],
        validation_data=data[1],
        strict=True,
    )


def curve(trial, name):
    return {step: float(value) for step, value in trial.tensor(name).values().items()}
