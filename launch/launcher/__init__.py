"""`shunter launch`: starts a node's ranks and supervises them. Nothing here imports JAX."""
