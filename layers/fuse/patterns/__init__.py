"""A file for each computation that `fuse` knows. Its `find(graph)` yields sites and near misses."""
