"""Extracts the visible text of a document, with one module for each family of formats."""
