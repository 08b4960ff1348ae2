"""Keras's own loops: `fit`, `evaluate`, `predict` and `train_on_batch`."""
