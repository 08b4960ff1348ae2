"""Statistics and norms of tensors, computed where the tensors live."""
