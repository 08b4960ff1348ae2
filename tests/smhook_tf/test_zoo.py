"""A part of the zoo. `python -m benchmarks.zoo` runs all of it."""

import pytest

from benchmarks.zoo.keras_cases import CASES
from tests.rules.helpers import assert_verdict

NAMES = ("conv saturated_tanh",)


@pytest.mark.parametrize("name", " ".join(NAMES).split())
@pytest.mark.long
def test_the_default_rules_are_right(out_dir, name):
    assert_verdict(CASES, name, out_dir)
