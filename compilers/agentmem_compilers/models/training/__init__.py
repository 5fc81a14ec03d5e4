"""The training loop that every method uses, and its parts."""
