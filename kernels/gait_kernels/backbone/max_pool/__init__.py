"""Max pools of stride 2: 2x2, and 3x3 with a padding of 1 as in a ResNet."""
