"""A dense layer's product, in the activation's dtype or in FP8."""
