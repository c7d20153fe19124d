"""Stepwise searches."""
