"""Batch jobs: rows are read, made into requests, run side by side and written in entry."""
