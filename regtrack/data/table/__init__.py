"""Partitioned rows and their splits."""
