"""What the CuTe DSL kernels share: the call from JAX, the compile cache and common device code."""
