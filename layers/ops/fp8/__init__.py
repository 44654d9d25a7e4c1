"""FP8 matrix products, shared by `linear` and `gated_mlp`."""
