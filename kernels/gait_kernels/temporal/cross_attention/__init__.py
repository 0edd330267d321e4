"""The cross-attention of TAM, without keys or values."""
