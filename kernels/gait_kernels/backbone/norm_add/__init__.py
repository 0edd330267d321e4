"""The end of a residual block: batch norm, the shortcut and the activation."""
