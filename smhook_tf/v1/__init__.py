"""Graphs that a `tf.compat.v1` session runs."""
