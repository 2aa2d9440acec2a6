"""The functions that people call: those of jax.numpy, jax.nn, jax.scipy and jax.image."""
