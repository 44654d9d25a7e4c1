"""`ops.rotary`."""
