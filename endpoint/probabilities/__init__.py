"""The model's odds, computed rather than sampled: of each choice, and of each field of a JSON reply."""
