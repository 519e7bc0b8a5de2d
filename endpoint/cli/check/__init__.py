"""What `endpoint check` finds out about a grammar and a model."""
