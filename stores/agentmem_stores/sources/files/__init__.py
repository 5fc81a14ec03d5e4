"""The text that a reader sees in a file, with one module for each format."""
