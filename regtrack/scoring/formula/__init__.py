"""R formulas."""
