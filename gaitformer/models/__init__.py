"""The network: backbone, pooling, TPA and head."""
