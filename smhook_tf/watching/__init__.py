"""Seeing the tensors that a pass makes, traced or eager, on each replica."""
