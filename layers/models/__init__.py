"""One decoder in plain Flax, its families, the rules that speed it up, and its Hugging Face checkpoints."""
