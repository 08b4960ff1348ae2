"""Keras's `fit`, on TensorFlow."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from ledger import Training, main, program
from sklearn.model_selection import KFold
from tables import Split, cancer, diabetes, digits
from texts import sources

keras.utils.set_random_seed(0)


class Account(keras.callbacks.Callback):
    """Keras logs an epoch's running mean. Reset before each batch, that is the batch's loss."""

    def on_train_begin(self, logs):
        self.training = Training()

    def on_train_batch_begin(self, batch, logs):
        self.model.reset_metrics()

    def on_train_batch_end(self, batch, logs):
        self.training.step(logs["loss"])

    def on_test_end(self, logs):
        self.training.validated(logs["loss"])


def fit(model, data, epochs, *callbacks):
    held = {"validation_data": data[2:], "validation_batch_size": 64} if data[2:] else {}
    account = Account()
    model.fit(*data[:2], 32, epochs, verbose=0, callbacks=[account, *callbacks], **held)
    account.training.finish(*model.get_weights())
    return account.training


def dense(*widths, last=None):
    hidden = [layers.Dense(width, "relu") for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *hidden, layers.Dense(widths[-1], last)])


@program
def keras_convnet():
    """A conv net on digits, with augmentation, batch norm and averaged weights."""
    stack = [
        layers.GaussianNoise(0.1),
        layers.Conv2D(16, 3),
        layers.BatchNormalization(momentum=0.9),
    ]
    stack += [layers.ReLU(), layers.MaxPooling2D(), layers.Flatten(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.AdamW(3e-3, use_ema=True, ema_momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    swap = keras.callbacks.SwapEMAWeights()
    fit(model, digits(8, 8, 1), 6, swap).assert_fell(to=0.15)


@program
def keras_regression():
    """A regression on diabetes, with a rate that falls on a plateau, stopped early."""
    model = dense(10, 16, 1)
    model.compile(keras.optimizers.RMSprop(3e-3), "huber")
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2)
    stopping = keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True)
    fit(model, diabetes(), 25, plateau, stopping).assert_fell(to=0.7)


@program
def keras_lstm():
    """A bidirectional LSTM tells three texts apart."""
    rows = sources(960)
    texts, y = [row["text"] for row in rows], np.array([row["label"] for row in rows])
    words = layers.TextVectorization(500)
    words.adapt(texts)
    x = words(texts).numpy()
    stack = [layers.Embedding(500, 16), layers.Bidirectional(layers.LSTM(16)), layers.Dense(3)]
    model = keras.Sequential(stack)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    fit(model, Split(x[128:], y[128:], x[:128], y[:128]), 6).assert_fell(to=0.5)


@program
def keras_cross_validation():
    """Three folds on breast cancer."""
    x, y = (each[:384] for each in cancer()[:2])
    for kept, held in KFold(3).split(x):
        model = dense(30, 16, 1, last="sigmoid")
        model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
        fit(model, Split(x[kept], y[kept], x[held], y[held]), 8).assert_fell(to=0.5)


@program
def keras_vae():
    """A VAE whose sampling layer adds the divergence through `add_loss`."""

    class Sample(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seed = keras.random.SeedGenerator(0)

        def call(self, moments):
            mean, log_variance = ops.split(moments, 2, axis=1)
            self.add_loss(0.01 * ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1))
            noise = keras.random.normal(ops.shape(mean), seed=self.seed)
            return mean + ops.exp(log_variance / 2) * noise

    model = keras.Sequential([dense(64, 32, 16), Sample(), dense(8, 32, 64, last="tanh")])
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    x, _, held, _ = digits()
    fit(model, Split(x, x, held, held), 6).assert_fell(to=0.3)


@program
def keras_gan():
    """A GAN on digits, in a `train_step` with two optimizers."""

    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = dense(16, 64, 64, last="tanh"), dense(64, 64, 1)
            self.optimizers = [keras.optimizers.Adam(1e-3, 0.5) for _ in range(2)]
            self.seed, self.total = keras.random.SeedGenerator(0), keras.metrics.Mean("loss")

        def draw(self, count):
            return self.generator(keras.random.normal((count, 16), seed=self.seed))

        def train_step(self, real):
            total = 0
            for part, optimizer in zip([self.critic, self.generator], self.optimizers, strict=True):
                with tf.GradientTape() as tape:
                    scores = self.critic(self.draw(32))
                    if part is self.critic:
                        scores = ops.concatenate([self.critic(real), -scores])
                    loss = ops.mean(ops.softplus(-scores))
                optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
                total += loss
            self.total.update_state(total)
            return {"loss": self.total.result()}

    def distance():
        return np.linalg.norm(gan.draw(200).numpy() - x[:, None], axis=2).min(1).mean()

    gan, x = Gan(), digits().x
    gan.compile()
    gan.built = True
    before = distance()
    fit(gan, (x, None), 15)
    assert distance() < 0.75 * before, (before, distance())


if __name__ == "__main__":
    main()
