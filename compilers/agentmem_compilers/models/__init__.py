"""Frozen models: finding and loading them, decoding, training beside them, and what a memory adds to a request."""
