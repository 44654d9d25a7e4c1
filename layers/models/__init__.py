"""A Llama-style decoder in plain Flax, the rules that speed it up, and its Hugging Face checkpoints."""
