"""Boosting and blending."""
