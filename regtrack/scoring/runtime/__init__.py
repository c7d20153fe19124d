"""The entry points that a model server calls."""
