"""Choosing tokens: the decoders, the questions that they ask, and the reference sampler."""
