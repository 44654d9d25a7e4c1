"""Where work runs and where its data waits: `place`, `remat`, `offload` and `host_adamw`."""
