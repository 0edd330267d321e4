"""Simulated people, as silhouettes and as footage."""
