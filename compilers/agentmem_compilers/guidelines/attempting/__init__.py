"""Having an agent attempt tasks: to evolve the guidelines, or to calibrate their delivery."""
