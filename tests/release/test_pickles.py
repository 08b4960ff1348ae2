"""Objects that release da073f1 pickled with their hooks."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import smhook

TRAIN = smhook.modes.TRAIN


def load(name):
    return pickle.loads(Path(__file__).with_name(f"{name}.pickle").read_bytes())


def test_a_model_loads_and_its_hook_records_nothing():
    model = load("model")
    assert model(torch.ones(1, 2)).item() == 5
    assert (model.hook.out_dir, model.hook.recorder.active) == ("memory://pickled/model", False)


def test_an_estimator_predicts_and_records_its_next_fit_as_it_was_set_up():
    estimator, x = load("booster"), np.arange(40.0).reshape(20, 2)
    assert estimator.predict(x[-1:]) == pytest.approx([27.52654])
    pickle.loads(pickle.dumps(estimator)).fit(x, x[:, 0])
    trial = smhook.create_trial("memory://pickled/booster")
    assert trial.tensor("hyperparameters/depth").value(0) == 2
    assert trial.tensor("trees/Gain").steps(TRAIN) == [0, 2]
    assert trial.collection("trees").reduction_config.reductions == ["max"]


def test_a_lightning_callback_keeps_its_collections():
    with load("lightning") as hook:
        weights = hook.get_collection("weights")
        assert weights.save_config.get_save_config(TRAIN).save_interval == 2
        assert hook.recorder.active and hook.out_dir == "memory://pickled/lightning"
