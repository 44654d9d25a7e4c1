"""The gated MLP of Llama and its kin: SwiGLU, GeGLU and ReGLU."""
