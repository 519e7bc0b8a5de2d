"""Turning a request's text, chat and images into the ids and tensors that the model reads."""
