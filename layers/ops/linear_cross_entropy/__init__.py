"""`ops.linear_cross_entropy`."""
