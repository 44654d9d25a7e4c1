"""JAX functions for PyTorch, and PyTorch functions for JAX. Only `api` can be imported without torch."""
