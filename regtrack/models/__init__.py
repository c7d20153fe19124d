"""The scikit-learn estimators and their serialization."""
