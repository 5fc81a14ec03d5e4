"""A frozen language model: its forward pass, its cache, its CUDA graphs and its chat template."""
