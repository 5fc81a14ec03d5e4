"""Frozen models, decoding, the training loop and the `MemorySource` protocol."""
