"""Typed columns, and parsing text into them."""
