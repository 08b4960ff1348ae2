import numpy as np
import pytest

import smhook
from smhook.exceptions import ConfigError
from smhook.testing import assert_healthy
from tests.report.runs import falling, step


def training(out_dir, losses):
    hook = smhook.BaseHook(out_dir)
    for loss in losses:
        step(hook, loss)
    return hook


def test_a_healthy_training_passes_and_its_hook_is_closed(out_dir):
    result = assert_healthy(training(out_dir, falling(200)), "loss_not_decreasing")
    assert "loss_not_decreasing" in result.passed and assert_healthy(out_dir)


@pytest.mark.parametrize(
    ("losses", "arguments", "text"),
    [
        ([1, 0.5, np.nan], {}, r"(?s)error: exploding_tensor.* step 2: .*\n  Try: \w"),
        (falling(200), {"require": ["dead_relu"]}, "dead_relu is required, but gave no verdict: "),
        (falling(9), {"require": "loss_spike", "rules": ["exploding_tensor"]}, "not among"),
        ([], {}, "No rule could judge"),
    ],
)
def test_it_fails_and_says_why(out_dir, losses, arguments, text):
    with pytest.raises(AssertionError, match=text):
        assert_healthy(training(out_dir, losses), **arguments)


def test_a_training_that_goes_on_and_a_misspelt_rule(out_dir):
    training(out_dir, falling(200)).flush()
    with pytest.raises(AssertionError, match="has not ended"):
        assert_healthy(out_dir)
    with pytest.raises(ConfigError, match="dead_relu"):
        assert_healthy(out_dir, "dead_rely")
