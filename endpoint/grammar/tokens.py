"""Moved to token_table.py."""

from endpoint.grammar.token_table import Mark

__all__ = ["Mark"]
