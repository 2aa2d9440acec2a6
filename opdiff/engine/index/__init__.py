"""The catalogue's names as plain data. With a stored index, a typo and `mode=list` need not load JAX."""
