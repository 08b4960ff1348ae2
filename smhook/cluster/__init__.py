"""Rank, world size and who writes."""
