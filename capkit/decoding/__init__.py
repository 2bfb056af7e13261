"""The cached beam-search step, and the host loop that repeats it."""
