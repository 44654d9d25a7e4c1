"""Kernel choice and sharding, placement, host work and reports. Private: use `shunter`."""
