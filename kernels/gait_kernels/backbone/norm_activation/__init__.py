"""Batch norm, (Leaky)ReLU and an optional max pool: all that lies between two convolutions."""
