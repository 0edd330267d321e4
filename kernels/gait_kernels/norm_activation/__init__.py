"""Batch norm, LeakyReLU and an optional 2x2 max pool: all that lies between two convolutions."""
