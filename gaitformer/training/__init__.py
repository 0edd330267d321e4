"""Losses, the optimiser recipe and the training loop."""
