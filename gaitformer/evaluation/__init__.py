"""Embedding, distances, the protocols and their reports."""
