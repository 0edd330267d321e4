"""The end of a network's last residual block, and the maximum over time after it."""
