name: jax
path: jit
backend: null # Follows `backend`.
model: null
