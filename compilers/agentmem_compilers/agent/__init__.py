"""Puts the chosen memories together for an answer."""
