"""Permutation importance, effects and their descriptions."""
