"""The layers that are installed in a model at load, and the batch that they all read."""
