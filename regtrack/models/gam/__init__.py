"""Generalised additive models."""

# Pickles of formats 1 and 2 name the class by this path.
lazy from .estimator import GAM

__all__ = ["GAM"]
