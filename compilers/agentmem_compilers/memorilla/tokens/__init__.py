"""The `tokens` variant: the question selects tokens of the best passages, and those become the soft tokens."""
