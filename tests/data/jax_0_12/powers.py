import jax.numpy as jnp
import numpy as np


def powers(x):
    return jnp.exp2(x)


def make():
    return powers, (jnp.bfloat16(np.arange(-20.0, 21)),)
