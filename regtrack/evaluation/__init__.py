"""Metrics, diagnostics, comparisons and checks, as plain records."""
