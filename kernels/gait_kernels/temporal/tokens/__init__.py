"""What lies between the matrix products of a TAM block: residual adds, layer norms, biases and GELU."""
