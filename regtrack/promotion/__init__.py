"""Promotion and rollback in the model registry."""
