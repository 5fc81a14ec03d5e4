"""Several roles of one model that answer together, in hidden states (LatentMAS) or in words."""
