"""Placing a step's first NaN by running it again, and the exception that ends a job."""
