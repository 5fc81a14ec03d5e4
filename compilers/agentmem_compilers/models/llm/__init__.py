"""A frozen language model: its forward pass, its cache and its chat template."""
