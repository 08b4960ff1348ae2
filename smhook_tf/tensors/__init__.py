"""Copying and reducing tensors where they live."""
