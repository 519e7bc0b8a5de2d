"""Adapters: reading them, putting them into the model, and choosing one for each row of a batch.

Requests know an adapter by its name. Each load under a name is a version with a key of its own, and the
model's layers know only keys.
"""

# The name, and the key, of the model without an adapter.
BASE = "base"
