"""Tool calls on a local model: the form that a call is written in, and the grammar that keeps it valid."""
