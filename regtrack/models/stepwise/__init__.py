"""Stepwise term selection."""

# Pickles of formats 1 and 2 name the class by this path.
lazy from .estimator import Stepwise

__all__ = ["Stepwise"]
