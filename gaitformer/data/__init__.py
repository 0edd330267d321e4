"""From files to sequences to batches, and the synthetic walkers."""
