"""The fragile formula is inside a public function of JAX, Flax or Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def bad_photon_counts():
    """The log likelihoods are about -8.5. jax.scipy.stats.poisson.logpmf subtracts terms of 1e7 and is far
    off.
    """

    def fn(counts, rate):
        log_p = jax.scipy.stats.poisson.logpmf(counts, rate)  # culprit
        return -log_p

    return fn, (np.float32([2000500, 3099000, 1500900, 4201000]), np.float32([2e6, 3.1e6, 1.5e6, 4.2e6]))


def bad_fine_residuals():
    """Each loss is about r^2 / 2. optax.log_cosh subtracts log 2 from nearly log 2 and returns noise."""

    def fn(prediction, target):
        loss = optax.log_cosh(prediction, target)  # culprit
        return loss * 1e6

    target = 1e-3 * _normal(0, 8)
    return fn, (target + 2e-4 * _normal(1, 8), target)


def bad_pressure_maps():
    """Each group should have unit variance. flax.linen.GroupNorm takes E[x^2] - E[x]^2, which cancels near
    1013.
    """
    norm = nn.GroupNorm(num_groups=2)

    def fn(variables, hectopascals):
        h = norm.apply(variables, hectopascals)  # culprit
        return nn.relu(h)

    x = 1013 + 0.5 * _normal(2, 2, 4, 4, 4)
    return fn, (norm.init(jax.random.key(0), x), x)


def clean_confident_logits():
    """Clean. optax.sigmoid_binary_cross_entropy copes with logits whose exp overflows."""

    def fn(logits, labels):
        return optax.sigmoid_binary_cross_entropy(logits, labels)

    return fn, (np.float32([-300, 150, 25, -25, 0.5, 1e4]), np.float32([1, 0, 1, 0, 1, 0]))


def clean_probit_tail():
    """Clean. jax.scipy.stats.norm.logcdf copes far out in the tail, where the cdf underflows."""

    def fn(z):
        return jax.scipy.stats.norm.logcdf(z)

    return fn, (np.float32([-200, -40, -15, -6, -1, 0.5]),)


def clean_loud_activations():
    """Clean. The squares would overflow float16, but flax.linen.RMSNorm takes them in float32."""
    norm = nn.RMSNorm(dtype=jnp.float16)

    def fn(variables, x):
        return norm.apply(variables, x)

    x = jnp.float16(3000 * _normal(3, 4, 16))
    return fn, (norm.init(jax.random.key(0), x), x)
