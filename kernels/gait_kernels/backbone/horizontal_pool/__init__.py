"""Horizontal pooling: mean + max over bands of rows, for every band size at once."""
