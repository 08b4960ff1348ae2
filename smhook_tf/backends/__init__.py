"""Seeing inside a step of Keras on JAX or on PyTorch."""
