"""A module that learns from reward what to recall of a game's earlier turns."""
