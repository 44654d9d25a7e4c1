"""Fused operations. Each chooses a backend, runs on its shard and has a gradient."""

__all__: list[str] = []
