"""FP8 matmuls, shared by `linear` and `gated_mlp`."""
