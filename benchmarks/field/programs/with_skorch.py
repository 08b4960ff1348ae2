"""skorch's nets, with the models that it ships."""

import torch
from ledger import Training, main, program
from sklearn.model_selection import GridSearchCV, cross_val_score
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Callback, EarlyStopping, GradientNormClipping, LRScheduler
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from skorch.toy import make_binary_classifier, make_classifier, make_regressor
from tables import cancer, diabetes, digits


class Account(Callback):
    def __init__(self, falls_to):
        self.falls_to = falls_to

    def on_train_end(self, net, **_):
        training = Training()
        for epoch in net.history:
            for batch in epoch["batches"]:
                if "train_loss" in batch:
                    training.step(batch["train_loss"])
            if "valid_loss" in epoch:
                training.validated(epoch["valid_loss"])
        training.finish(net.module_)
        training.assert_fell(self.falls_to)


SETTINGS = {"batch_size": 32, "iterator_train__shuffle": True, "verbose": 0}


def held_out(data):
    return predefined_split(Dataset(data.held_x, data.held_y))


@program
def skorch_classifier():
    """A classifier of digits that ends in a softmax, with clipping and a cosine schedule."""
    data = digits()
    module = make_classifier(input_units=64, hidden_units=64, output_units=10, dropout=0.1)
    callbacks = [GradientNormClipping(1), LRScheduler("CosineAnnealingLR", T_max=8), Account(0.2)]
    net = NeuralNetClassifier(module, lr=0.1, optimizer__momentum=0.9, max_epochs=8, **SETTINGS)
    net.set_params(callbacks=callbacks, train_split=held_out(data)).fit(data.x, data.y)
    assert net.score(data.held_x, data.held_y) > 0.9


@program
def skorch_regressor():
    """A regression on diabetes, stopped early, with the best weights restored."""
    data = diabetes()
    callbacks = [Account(0.75), EarlyStopping(load_best=True)]
    net = NeuralNetRegressor(make_regressor(input_units=10), max_epochs=40, **SETTINGS)
    net.set_params(callbacks=callbacks, train_split=held_out(data)).fit(data.x, data.y)
    assert net.score(data.held_x, data.held_y) > 0.25


@program
def skorch_cross_validation():
    """Five folds by `cross_val_score`, on breast cancer."""
    x, y, _, _ = cancer()
    net = NeuralNetBinaryClassifier(
        make_binary_classifier(input_units=30, output_units=1), lr=0.1, train_split=None, **SETTINGS
    )
    net.set_params(callbacks=[Account(0.5)])
    assert cross_val_score(net, x, y.astype("float32"), error_score="raise").mean() > 0.93


@program
def skorch_grid_search():
    """A sweep of five fits by `GridSearchCV`, over the width."""
    x, y, _, _ = digits()
    net = NeuralNetClassifier(
        make_classifier(input_units=64, output_units=10), optimizer=torch.optim.Adam, **SETTINGS
    )
    net.set_params(max_epochs=4, train_split=None, callbacks=[Account(0.3)])
    search = GridSearchCV(net, {"module__hidden_units": [32, 64]}, cv=2, error_score="raise")
    assert search.fit(x, y).best_score_ > 0.85


if __name__ == "__main__":
    main()
