"""Transforms that make any PyTorch module faster: `fuse` for training, and `fold` for inference."""
