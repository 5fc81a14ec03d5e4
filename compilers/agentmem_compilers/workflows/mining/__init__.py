"""Mining skills: attempt tasks, draft skills from solved and failed pairs, and keep those that help."""
