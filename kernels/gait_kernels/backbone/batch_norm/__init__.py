"""Batch norm's statistics: accurate over any batch, and additive across devices."""
