"""The moving-average split into trend and seasonal part."""
