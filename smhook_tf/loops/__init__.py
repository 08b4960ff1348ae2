"""Loops that the user wrote, with tapes, optimizers and `tf.function`."""
