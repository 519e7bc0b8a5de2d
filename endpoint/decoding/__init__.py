"""Choosing tokens: grammars, sampling and alignment."""
