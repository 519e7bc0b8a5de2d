"""Fitting the odds of a question to labelled rows, and finding the threshold that keeps a promise."""
