"""Forward passes over the key/value pool."""
