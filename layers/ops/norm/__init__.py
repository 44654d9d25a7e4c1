"""What `rms_norm` and `layer_norm` share: one op, one reference and one CuTe kernel."""
