"""`export`: a skill or a fact store as weights that other engines load with no code of ours, or guidelines as text."""
