"""Device and host memory: the limits on each, and how arrays move between them or are lent to a library."""
