"""The yardstick of the exhaustive sweep: one process takes `exp`'s largest error over every float32."""

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 2**20

exp, largest = jax.jit(jnp.exp), 0.0
with np.errstate(all="ignore"):
    for first in range(0, 2**32, BLOCK):
        x = np.arange(first, first + BLOCK, dtype=np.uint32).view(np.float32)
        result, truth = np.asarray(exp(x)), np.exp(x.astype(np.float64))
        errors = np.abs(result - truth) / np.spacing(truth.astype(np.float32))
        # A result that is flushed to zero or has overflowed has no error in ULP.
        largest = max(largest, np.max(errors, where=np.isfinite(errors) & (result != 0), initial=0))
print(largest)
