"""Keeps an optimizer's state in host memory: `offload` and `host_adamw`."""
