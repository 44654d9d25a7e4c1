"""Reads and writes Hugging Face model folders: the config, the tokenizer and the weights."""
