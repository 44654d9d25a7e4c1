"""Compares a swapped model with the stock one, layer by layer."""
