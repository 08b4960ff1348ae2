"""Losses that are given the wrong arguments, and sound ones that look like them."""

import keras
import numpy as np
import pytest
from keras import layers, losses

import smhook
from smhook_tf import KerasHook

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::SyntaxWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(64, 6)).astype("float32")
CLASSES = X[:, :3].argmax(1)
SPARSE = "sparse_categorical_crossentropy"
WORDS = RANDOM.integers(1, 20, (64, 13))
PADDED = WORDS * (np.arange(13) < RANDOM.integers(2, 8, (64, 1)))
PIXELS = RANDOM.uniform(0, 255, (64, 4, 4, 1)).astype("float32")


def verdict(out_dir, stack, loss, x, y, is_eager=True, **options):
    """Four steps. Tracing takes most of their time, so most run eagerly."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])
    model.compile(keras.optimizers.SGD(0.01), loss, run_eagerly=is_eager)
    model.fit(x, y, 16, verbose=0, callbacks=[KerasHook(out_dir, strict=True)], **options)
    return smhook.check(out_dir)


def warnings(result):
    return [each.rule for each in result.findings if each.severity != "info"]


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy"])
def test_a_softmax_over_one_unit(out_dir, loss):
    stack = [layers.Dense(1, "softmax", name="out")]
    (finding,) = verdict(out_dir, stack, loss, X, CLASSES % 2, is_eager=loss != "mse").findings
    assert (finding.rule, finding.layer, finding.step) == ("constant_output", "out", 0)
    assert "softmax over one unit" in finding.message


@pytest.mark.parametrize(
    ("make", "loss", "y", "rule", "is_sound"),
    [
        (lambda: [layers.Dense(1)], "mse", CLASSES, "loss_broadcast", True),
        (lambda: [layers.Dense(3)], "mse", CLASSES[:, None], "loss_broadcast", False),
        (lambda: [layers.Dense(1)], losses.Huber(), X[:, :2], "loss_broadcast", False),
        (lambda: [layers.Dense(3, "softmax")], SPARSE, CLASSES, "double_softmax", True),
        (lambda: [layers.Dense(3)], SPARSE, CLASSES, "double_softmax", False),
        (
            lambda: [layers.Dense(1)],
            losses.BinaryCrossentropy(),
            CLASSES % 2,
            "double_softmax",
            False,
        ),
        (
            lambda: [layers.Dense(3), layers.Lambda(keras.ops.softmax)],
            *(losses.SparseCategoricalCrossentropy(True), CLASSES, "double_softmax", False),
        ),
        (lambda: [layers.Dense(3, "sigmoid")], SPARSE, CLASSES, "wrong_axis", True),
        (lambda: [layers.Dense(3), layers.Softmax(0)], SPARSE, CLASSES, "wrong_axis", False),
        (
            lambda: [layers.Dense(1, "sigmoid")],
            *("categorical_crossentropy", CLASSES[:, None] % 2, "wrong_axis", False),
        ),
    ],
)
def test_a_losss_arguments(out_dir, make, loss, y, rule, is_sound):
    result = verdict(out_dir, make(), loss, X, y)
    assert warnings(result) == [rule] * (not is_sound) and (rule in result.passed) == is_sound


def test_the_users_own_loss_may_take_any_shapes(out_dir):
    def mean_squared_pinball(y, quantiles):
        return keras.ops.square(y - quantiles)

    assert verdict(out_dir, [layers.Dense(3)], mean_squared_pinball, X, X[:, :1]).findings == []


class Attends(layers.Layer):
    def __init__(self, is_causal):
        super().__init__()
        self.attention, self.is_causal = layers.MultiHeadAttention(1, 4), is_causal

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=self.is_causal)


def language_model(*mixing, mask_zero=False):
    return [layers.Embedding(20, 4, mask_zero=mask_zero), *mixing, layers.Dense(20, "softmax")]


@pytest.mark.parametrize(
    ("make", "fires"),
    [
        (lambda: [layers.SimpleRNN(4, return_sequences=True)], True),
        (lambda: [Attends(True)], True),
        (lambda: [Attends(False)], False),
        (lambda: [layers.SimpleRNN(4), layers.RepeatVector(13)], False),
    ],
)
@pytest.mark.long
def test_targets_that_are_the_inputs(out_dir, make, fires):
    result = verdict(out_dir, language_model(*make()), SPARSE, WORDS, WORDS)
    assert [(x.rule, x.severity) for x in result.findings] == [
        ("label_alignment", "warning" if fires else "info")
    ]


@pytest.mark.parametrize("cure", [None, "mask_zero", "ignore_class", "sample_weight"])
def test_padding_in_the_loss(out_dir, cure):
    stack, x, y = language_model(mask_zero=cure == "mask_zero"), PADDED[:, :-1], PADDED[:, 1:]
    loss = losses.SparseCategoricalCrossentropy(ignore_class=0 if cure == "ignore_class" else None)
    weights = np.sign(y) if cure == "sample_weight" else None
    result = verdict(out_dir, stack, loss, x, y, cure != "mask_zero", sample_weight=weights)
    assert warnings(result) == ["padding_in_loss"] * (not cure)
    assert "label_alignment" in result.passed


@pytest.mark.parametrize(
    ("divisor", "make", "layer"),
    [
        (1, list, None),
        (255, list, "scale"),
        (1, lambda: [layers.Rescaling(1 / 127.5, -1, name="again")], "again"),
        (255, lambda: [layers.BatchNormalization(epsilon=1e-9)], None),
    ],
)
def test_images_that_are_rescaled_twice(out_dir, divisor, make, layer):
    stack = [layers.Rescaling(1 / 255, name="scale"), *make(), layers.Flatten()]
    result = verdict(
        out_dir, [*stack, layers.Dense(3, "softmax")], SPARSE, PIXELS / divisor, CLASSES
    )
    assert [(x.rule, x.layer) for x in result.findings] == [("check_input_images", layer)] * bool(
        layer
    )
