"""Saving and loading estimators and studies."""
