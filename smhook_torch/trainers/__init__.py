"""Libraries that run the loop, and know things that PyTorch's own calls do not show."""
