"""A mixture of gated MLPs, in which each token goes to the experts that it chose."""
