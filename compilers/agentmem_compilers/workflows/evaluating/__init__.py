"""`eval`: scoring a memory beside its controls, gating on the scores, and reporting them."""
