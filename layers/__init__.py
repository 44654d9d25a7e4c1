"""Ops, Flax modules and the Llama model. Private: use `shunter`."""
