"""Where a step's time goes. docs/profiler.md describes it."""

from smhook.profiler.summary import Breakdown, NoProfile, Spread, Times, breakdown

__all__ = ["Breakdown", "NoProfile", "Spread", "Times", "breakdown"]
