"""A network's first convolution with its batch norm and activation, whose output is never stored."""
