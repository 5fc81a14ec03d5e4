"""Compiling an agent from demonstrations: conversations whose assistant turns the model learns to write."""
