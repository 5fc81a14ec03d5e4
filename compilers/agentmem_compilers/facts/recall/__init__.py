"""Finding what a store has on a question."""
