"""From a Step to bytes in a store, off the training thread."""
