"""Operations on clips of features: the paper's three kernels, the two streams and the token side."""
