"""Adapters for other libraries' estimators."""
