"""Lessons that code alone can find."""
