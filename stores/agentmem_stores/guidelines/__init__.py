"""The guideline store: the evidence, the guidelines derived from it, and what people decided about them."""

KIND = "guideline-store"
INDEX = "index"
"""The folder, inside a store, of the collection that holds its vectors."""
