"""Column statistics and validation."""
