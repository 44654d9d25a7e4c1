"""Reads compiled XLA programs: `parser` their text, and `flow` the values that pass through them."""
