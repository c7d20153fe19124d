"""The analyses that a study runs on each fitted model."""
