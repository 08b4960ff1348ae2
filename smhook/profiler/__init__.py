"""Where a step's time goes. docs/profiler.md describes it."""
