"""Reading files, validating and preprocessing columns, and storing and splitting rows."""
