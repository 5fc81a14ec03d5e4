"""SkillMem: a skill as a small matrix that a frozen model reads by cross-attention."""
