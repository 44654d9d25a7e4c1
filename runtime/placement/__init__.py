"""Where work runs and where its activations wait: `place` and `remat`."""
