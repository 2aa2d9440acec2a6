"""Op by op against jitted, on a CPU with FMA under JAX 0.10.2."""

import jax
import jax.numpy as jnp
import numpy as np


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def bad_photon_mass():
    """Photons have E == p and mass 0, as op by op. Jitted, a fused multiply-add leaves a residue: NaN."""

    def fn(energy, momentum):
        mass = jnp.sqrt(energy * energy - momentum * momentum)  # culprit
        return mass / 0.938

    momentum = np.random.default_rng(0).uniform(1, 3, 16).astype(np.float32)
    energy = momentum.copy()
    energy[::4] *= 1.5
    return fn, (energy, momentum)


def bad_guarded_log():
    """Op by op the guard gives -18.42 at p == 1. Jitted, XLA folds 1 + 1e-8 into 1 and the loss is
    infinite.
    """

    def fn(p_fake, weight):
        log_real = jnp.log(1.0 - p_fake + 1e-8)  # culprit
        return -(weight * log_real).mean()

    return fn, (np.float32([0.25, 0.5, 1.0, 0.75]), np.float32([1, 2, 0.5, 1]))


def bad_stellar_flux():
    """Op by op, fluxes are about 1e-14 W/m^2. Jitted, a / d / d becomes a / (d * d), which overflows: 0."""

    def fn(luminosity, distance):
        per_steradian = luminosity * (0.25 / np.pi)
        flux = per_steradian / distance / distance  # culprit
        return flux * 1e3

    return fn, (np.float32([3.8e26, 9.1e27, 2.2e28, 5e26]), np.float32([3e19, 8e19, 2.5e20, 4e19]))


def clean_gated_unit():
    """Clean. A bfloat16 gate; either way the result is within bfloat16 rounding."""

    def fn(gate, up, scale):
        return jax.nn.silu(gate) * up * scale

    return fn, tuple(jnp.bfloat16(_normal(seed, 8, 16)) for seed in range(3))


def clean_blend():
    """Clean. A float16 blend with multiply-adds to fuse; either way the result is within float16 rounding."""

    def fn(front, back, alpha):
        mixed = alpha * front + (1 - alpha) * back
        return jnp.sqrt(mixed * mixed + 0.25)

    rng = np.random.default_rng(3)
    return fn, tuple(jnp.float16(rng.uniform(0.1, 0.9, (8, 16))) for _ in range(3))


def clean_upcast_energy():
    """Clean. Jitted, the bfloat16 rounding before the upcast may be skipped; the result is as near or
    nearer.
    """

    def fn(x, scale):
        h = (x * scale).astype(jnp.float32)
        return jnp.sqrt(jnp.mean(h * h, -1)).astype(jnp.bfloat16)

    return fn, (jnp.bfloat16(_normal(4, 16, 8)), jnp.bfloat16(1 + 0.1 * _normal(5, 8)))
