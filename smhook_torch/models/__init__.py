"""A registered model's layers and parameters, and how their calls are seen."""
