"""Turning what was seen of a step into stored values, probes and the first NaN."""
