"""For pytest: an assertion about a training, and the suite that every adapter passes."""

import pytest

pytest.register_assert_rewrite("smhook.testing.conformance")

from smhook.testing.conformance import Conformance  # noqa: E402
from smhook.testing.driver import Driver  # noqa: E402
from smhook.testing.healthy import assert_healthy  # noqa: E402

__all__ = ["Conformance", "Driver", "assert_healthy"]
