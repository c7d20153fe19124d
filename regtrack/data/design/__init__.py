"""Design matrices and their sufficient statistics."""
