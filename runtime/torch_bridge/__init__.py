"""JAX functions for PyTorch, and PyTorch functions for JAX. `api` imports the rest, and torch, when called."""
