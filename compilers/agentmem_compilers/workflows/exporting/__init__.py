"""A skill or a fact store as weights that other engines load with no code of ours."""
