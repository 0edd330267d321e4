"""3x3 convolutions with few channels, which cuDNN runs far below the card's limits."""
