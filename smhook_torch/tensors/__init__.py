"""Reading, copying and reducing tensors where they live. Nothing here knows of steps."""
