"""Coefficient tables, hypothesis tests and diagnostics of the linear models."""
