"""The loss of a step that has no backward pass to show it."""
