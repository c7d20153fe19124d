"""Formulas, encodings and prediction from fitted state.

This package is copied into every saved model, so it uses relative imports and needs only NumPy,
pandas and (for intervals and splines) SciPy.
"""
