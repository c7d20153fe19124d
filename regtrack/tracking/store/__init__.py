"""Connecting to an MLflow store."""
