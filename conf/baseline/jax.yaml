name: jax
path: jit
backend: null # Follows `backend`.
