"""Benchmarks: `./run bench [NAME...]`. Each module but the harness is one benchmark, with a `run()`."""
