"""The suite that every adapter passes: see docs/adding-a-framework.md. It needs pytest."""

import pytest

pytest.register_assert_rewrite("smhook.testing.conformance")

from smhook.testing.conformance import Conformance  # noqa: E402
from smhook.testing.driver import Driver  # noqa: E402

__all__ = ["Conformance", "Driver"]
