"""A matmul in which each group of rows has its own kernel, as the experts of a mixture have."""
