"""What the patterns share: the sites that they yield, and readers of softmaxes, masks and losses."""
