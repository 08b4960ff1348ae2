"""A part of the zoo. `python -m benchmarks.zoo` runs all of it."""

import pytest

from benchmarks.zoo.torch_cases import CASES
from tests.rules.helpers import assert_verdict

NAMES = (
    "mlp warm_up frozen_layer zero_head accumulation full_batch sparse_embedding loss_scaler",
    "nan_in_batch dead_channels saturated_tanh deep_sigmoid rate_too_high large_init detached",
    "no_zero_grad softmax_twice stays_in_eval same_batch corrupt_batch shuffled_labels rare_class",
    "full_batch_from_a_loader density wrong_sign encoder_and_head two_parts_shuffled",
)


@pytest.mark.parametrize("name", " ".join(NAMES).split())
def test_the_default_rules_are_right(out_dir, name):
    assert_verdict(CASES, name, out_dir)
