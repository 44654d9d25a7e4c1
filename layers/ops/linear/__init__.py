"""A dense layer's matmul, in the activation's dtype or in FP8."""
