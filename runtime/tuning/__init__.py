"""Choice by measurement: times the backends, for `kernel/tuning_cache.py` to keep the results."""
