"""A program as a graph, and the interpreter that runs it. Only `jax` and `torch` know a framework."""
