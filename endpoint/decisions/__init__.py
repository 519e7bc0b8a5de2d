"""Answering typed questions about an input, with a probability for each label."""

from endpoint.decisions.wording import messages_for

__all__ = ["messages_for"]
