"""Fitting a study, and logging its results."""
