"""The one trainer: students, the two objectives that they learn from, and the search among sizes."""
