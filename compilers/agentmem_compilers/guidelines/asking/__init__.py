"""Lessons that a model writes and code checks."""
