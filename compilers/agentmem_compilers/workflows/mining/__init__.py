"""Mining skills: attempt tasks, write a skill from each solved and failed pair, and keep those that help."""
