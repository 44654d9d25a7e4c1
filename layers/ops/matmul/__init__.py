"""A matmul for Hopper that takes an epilogue, shared by the gated MLP and everything in FP8."""
