"""Logging a study's results to MLflow."""
