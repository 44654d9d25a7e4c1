"""Choice by measurement: timing the backends, and keeping the results."""
