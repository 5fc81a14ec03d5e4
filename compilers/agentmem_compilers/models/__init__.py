"""Frozen models, decoding, the training loop and the Memory protocol."""
