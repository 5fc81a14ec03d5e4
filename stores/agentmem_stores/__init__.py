"""Sources and artifacts on disk. Nothing here imports torch."""
