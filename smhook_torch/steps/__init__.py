"""Following the loop: where steps begin and end, and what each one stores."""
