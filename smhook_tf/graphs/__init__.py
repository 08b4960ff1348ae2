"""Second graphs of a step, which also return what they saw."""
