"""The HTTP front end, which needs the `serve` extra."""
