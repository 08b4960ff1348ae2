"""The values that every part shares: what a tensor is, its statistics, and a step's data."""
