import time

import pytest


class Clock:
    """Stands still until it is told to pass, so that every time in a test is exact."""

    def __init__(self):
        self.now = 1000.0

    def sleep(self, milliseconds):
        self.now += milliseconds / 1000


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock
