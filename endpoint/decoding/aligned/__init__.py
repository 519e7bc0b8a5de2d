"""Sampling valid texts with the model's own odds, and the trie that those methods learn."""
