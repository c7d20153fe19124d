"""Finding a model's training rows in other data."""
