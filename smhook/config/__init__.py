"""What to save, when and where: the settings, and their validation."""
