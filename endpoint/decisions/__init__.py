"""Answering typed questions about an input, with a probability for each label."""
