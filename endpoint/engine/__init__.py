"""Running the model for many requests at once, on one thread."""
