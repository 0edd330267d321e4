"""Convolutions for inference: folded norms, packed weights, Winograd's algorithm and int8."""
