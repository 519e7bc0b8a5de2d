"""`endpoint bench`."""
