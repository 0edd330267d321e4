"""Embedding, distances, the CASIA-B protocol and its report."""
