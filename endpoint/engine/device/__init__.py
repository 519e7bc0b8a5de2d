"""Sampling in torch, on the device that holds the logits."""
