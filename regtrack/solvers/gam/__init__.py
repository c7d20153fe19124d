"""Penalized GLMs with REML smoothing parameters."""
