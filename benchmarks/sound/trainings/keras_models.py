"""Keras, through `fit` and through a gradient tape."""

import keras
import numpy as np
import tensorflow as tf
from keras import Input, Sequential, callbacks, layers, losses, optimizers
from sklearn import datasets

from benchmarks.sound.data import digits, learnt, seasonal_windows, source_lines, split


def keras_convnet():
    """A small convolutional net on one-hot labels, with a validation split."""
    x, y, x_test, y_test = digits(8, 8, 1)
    features = [layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = Sequential(
        [Input((8, 8, 1)), *features, layers.Dropout(0.4), layers.Dense(10, "softmax")]
    )
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        x, keras.utils.to_categorical(y), batch_size=64, epochs=20, validation_split=0.1, verbose=2
    )
    assert learnt(np.mean(model.predict(x_test, verbose=0).argmax(1) != y_test), 0.15)


def keras_regression():
    """Raw targets, a normalization layer, and early stopping that restores the best weights."""
    x, y, x_test, y_test = split(*datasets.make_friedman1(2000, noise=1))
    normalize = layers.Normalization()
    normalize.adapt(x)
    model = Sequential(
        [normalize, layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
    )
    model.compile(optimizers.Adam(5e-3), "mae")
    stop = callbacks.EarlyStopping(patience=4, restore_best_weights=True)
    model.fit(x, y, batch_size=64, epochs=30, validation_split=0.2, callbacks=[stop], verbose=2)
    assert learnt(model.evaluate(x_test, y_test, verbose=0), np.abs(y_test - y.mean()).mean() / 2)


def keras_text_classifier():
    """Masked and pooled embeddings, with a loss that takes logits."""
    x, y, x_val, y_val = source_lines()
    embed = layers.Embedding(int(max(x.max(), x_val.max())) + 1, 16, mask_zero=True)
    model = Sequential(
        [embed, layers.GlobalAveragePooling1D(), layers.Dropout(0.2), layers.Dense(4)]
    )
    model.compile("adam", losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    run = model.fit(x, y, epochs=8, validation_data=(x_val, y_val), verbose=2)
    assert learnt(1 - run.history["val_accuracy"][-1], 0.35)


def keras_denoising_autoencoder():
    """A functional model removes noise from images."""
    x, _, x_val, _ = digits(64)
    noisy, noisy_val = (np.clip(a + np.random.normal(0, 0.3, a.shape), 0, 1) for a in (x, x_val))
    images = Input((64,))
    code = layers.Dense(32, "relu")(layers.Dense(64, "relu")(images))
    model = keras.Model(images, layers.Dense(64, "sigmoid")(layers.Dense(64, "relu")(code)))
    model.compile("adam", "binary_crossentropy", metrics=["mse"])
    run = model.fit(noisy, x, epochs=18, validation_data=(noisy_val, x_val), verbose=2)
    assert learnt(run.history["val_mse"][-1], np.mean((noisy_val - x_val) ** 2))


def keras_gru_forecaster():
    """A GRU with RMSprop, whose rate falls when validation levels off."""
    x, y, x_val, y_val = seasonal_windows()
    model = Sequential([Input((24, 1)), layers.GRU(16), layers.Dense(1)])
    model.compile(optimizers.RMSprop(5e-3), "mse", metrics=["mae"])
    slow = callbacks.ReduceLROnPlateau(factor=0.5, patience=2)
    run = model.fit(x, y, 64, 12, validation_data=(x_val, y_val), callbacks=[slow], verbose=2)
    assert learnt(run.history["val_loss"][-1], np.mean((x_val[:, -1] - y_val) ** 2))


def keras_class_weights():
    """Finds a rare class with class weights, and stops on the validation AUC."""
    x, y, *val = split(*datasets.make_classification(8000, n_informative=8, weights=[0.95]), True)
    hidden = [layers.Dense(64, "relu"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = Sequential([Input((20,)), *hidden, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    stop = callbacks.EarlyStopping("val_auc", patience=3, mode="max", restore_best_weights=True)
    weights = dict(enumerate(len(y) / 2 / np.bincount(y)))
    model.fit(x, y, 128, 20, 2, [stop], validation_data=tuple(val), class_weight=weights)
    assert learnt(1 - model.evaluate(*val, verbose=0)[1], 0.3)


def keras_gradient_tape():
    """A compiled custom step over a shuffled dataset, with cosine decay."""

    @tf.function
    def train_step(images, labels):
        with tf.GradientTape() as tape:
            loss = criterion(labels, model(images, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    x, y, x_val, y_val = digits(64)
    model = Sequential(
        [Input((64,)), layers.Dense(64, "relu"), layers.Dropout(0.2), layers.Dense(10)]
    )
    optimizer = optimizers.SGD(optimizers.schedules.CosineDecay(0.05, 12 * 45), 0.9)
    criterion = losses.SparseCategoricalCrossentropy(from_logits=True)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(32)
    for _ in range(12):
        for images, labels in dataset:
            train_step(images, labels)
        print("validation loss", float(criterion(y_val, model(x_val, training=False))))
    assert learnt(np.mean(np.argmax(model(x_val, training=False), 1) != y_val), 0.15)
