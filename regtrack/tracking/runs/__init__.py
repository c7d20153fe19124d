"""Writing and reading runs and registered models."""
