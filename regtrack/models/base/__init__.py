"""The estimator base class, its fit result and its report."""
