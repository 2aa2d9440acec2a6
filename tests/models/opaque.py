"""shard_map, Pallas and factorisations. These need four devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _over_vocabulary(local):
    mesh = Mesh(np.array(jax.devices()[:4]), ("vocab",))
    return jax.shard_map(local, mesh=mesh, in_specs=P(None, "vocab"), out_specs=P())


def _by_row_blocks(kernel, *arrays):
    x = arrays[0]
    block = pl.BlockSpec((4, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[0] // 4,),
        in_specs=[block] * len(arrays),
        out_specs=block,
        interpret=True,
    )(*arrays)


def _logits():
    logits = 3 * _normal(0, 3, 32)
    logits[1, 21] = 97
    return logits


def _samples():
    rng = np.random.default_rng(1)
    return np.float32(rng.uniform(1e-5, 1e-4, (8, 16))), np.float32(rng.uniform(1e-3, 4e-3, (8, 16)))


def _covariance():
    a = _normal(2, 32, 96)
    return np.float32(1e-4 * (a @ a.T / 96 + np.eye(32)))


def bad_vocabulary_partition():
    """Row 1 should be 97. The exp overflows on the third shard only, and psum spreads the inf."""

    def log_partition(logits):
        weights = jnp.exp(logits)  # culprit
        total = jax.lax.psum(weights.sum(-1), "vocab")
        return jnp.log(total)

    return _over_vocabulary(log_partition), (_logits(),)


def bad_opacity_kernel():
    """The opacities are about 1e-7. 1 - exp(-x) cancels inside the Pallas kernel, by tens of percent."""

    def kernel(density_ref, step_ref, out_ref):
        depth = density_ref[...] * step_ref[...]
        alpha = 1 - jnp.exp(-depth)  # culprit
        out_ref[...] = alpha

    def fn(density, step):
        return _by_row_blocks(kernel, density, step)

    return fn, _samples()


def bad_gaussian_volume():
    """The log determinant is about -274. The factorisation is fine; the product of its diagonal underflows:
    -inf.
    """

    def fn(covariance):
        factor = jnp.linalg.cholesky(covariance)
        volume = jnp.prod(jnp.diagonal(factor))  # culprit
        return 2 * jnp.log(volume)

    return fn, (_covariance(),)


def clean_vocabulary_partition():
    """Clean. The maximum over all shards is taken off first. Terms that underflow are negligible."""

    def log_partition(logits):
        top = jax.lax.pmax(jax.lax.stop_gradient(logits).max(-1), "vocab")
        total = jax.lax.psum(jnp.exp(logits - top[:, None]).sum(-1), "vocab")
        return top + jnp.log(total)

    return _over_vocabulary(log_partition), (_logits(),)


def clean_opacity_kernel():
    """Clean. The kernel uses expm1."""

    def kernel(density_ref, step_ref, out_ref):
        out_ref[...] = -jnp.expm1(-density_ref[...] * step_ref[...])

    def fn(density, step):
        return _by_row_blocks(kernel, density, step)

    return fn, _samples()


def clean_gaussian_outliers():
    """Clean. The determinant would underflow, but its logarithm is summed; solve and top_k are well
    conditioned.
    """

    def fn(covariance, points):
        factor = jnp.linalg.cholesky(covariance)
        white = jax.scipy.linalg.solve_triangular(factor, points.T, lower=True)
        energy = 0.5 * jnp.square(white).sum(0) + jnp.log(jnp.diagonal(factor)).sum()
        return jax.lax.top_k(energy, 3)[0]

    return fn, (_covariance(), 0.01 * _normal(3, 8, 32))
