"""`ops.layer_norm`."""
