"""Flax's layers on our ops. `attention`, `norm` and `linear` serve both APIs, whose settings share names."""
