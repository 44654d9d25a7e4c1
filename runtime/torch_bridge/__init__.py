"""JAX functions for PyTorch, and PyTorch functions for JAX. `api` imports torch only when it is called."""
