"""The front end for JAX: a function's jaxpr as a graph whose ops run in XLA or in float64."""
