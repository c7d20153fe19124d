"""Monitoring a saved model for drift and degradation."""
