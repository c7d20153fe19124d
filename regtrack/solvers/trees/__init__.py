"""CART and random forests."""
