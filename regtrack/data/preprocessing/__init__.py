"""Preprocessing: from a data source to training rows and their formula."""
