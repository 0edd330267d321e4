"""Backbones turn frames into feature maps. Each file here registers one, and its architecture."""
