"""The position add, the trend/seasonal split and both streams' cross-attention, merged."""
