"""The step clock, what to save now, and turning a framework's tensors into a Step."""
